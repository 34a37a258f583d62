"""Counters, logs and metrics."""

import logging

import prometheus_client
import pytest
import torch

import bigsafe
from bigsafe.prometheus import Collector


def test_counters_metrics_and_one_log_line_for_each_site(caplog):
    registry = prometheus_client.CollectorRegistry()
    registry.register(Collector())
    before, x = bigsafe.status().counts.get(("aten.cumprod", "chunked"), 0), torch.ones(9, 4)
    with caplog.at_level(logging.INFO, "bigsafe"), bigsafe.override(limit=8):
        for _ in range(3):
            x.cumprod(1)
            x.cumprod(1)
            with bigsafe.override(mode="strict"), pytest.raises(bigsafe.IndexOverflowError):
                x.cumprod(1)
    assert [record.args[0] for record in caplog.records] == ["chunked", "chunked", "raised"]
    assert bigsafe.status().counts["aten.cumprod", "chunked"] == before + 6
    assert f"aten.cumprod: {before + 6:,} chunked" in str(bigsafe.status())
    labels = {"op": "aten.cumprod", "action": "chunked"}
    assert registry.get_sample_value("bigsafe_events_total", labels) == before + 6
    labels = {"runtime": "torch", "state": "guarded", "mode": "repair"}
    assert registry.get_sample_value("bigsafe_guard", labels) == 1


def test_forked_workers_count_their_own_calls_and_a_hook_adds_them_up(python, tmp_path):
    script = """
        import os, bigsafe, torch
        from prometheus_client import CollectorRegistry, Counter, multiprocess

        events = Counter("bigsafe_events", "Calls that passed a limit.", ["op", "action"])
        bigsafe.on_event(lambda event: events.labels(event.op, event.action).inc())
        torch.ones(9, 2).cumsum(1)
        if not os.fork():
            torch.ones(9, 2).cumsum(1)
            os._exit(sum(bigsafe.status().counts.values()))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
        multiprocess.MultiProcessCollector(registry := CollectorRegistry())
        print(sum(sample.value for metric in registry.collect() for sample in metric.samples))
    """
    result = python(script, BIGSAFE_LIMIT="8", PROMETHEUS_MULTIPROC_DIR=str(tmp_path))
    assert result.stdout == "1\n2.0\n"
