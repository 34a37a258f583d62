"""Modes, events and errors, through real torch calls."""

import gc
import logging
import pickle
import weakref

import pytest
import torch

import bigsafe
from bigsafe import eventlog


@pytest.mark.parametrize(
    ("mode", "actions"), [("repair", ["chunked"]), ("report", ["reported"]), ("off", [])]
)
def test_modes_that_run(mode, actions, events):
    x = torch.randn(30, 10)
    expected = x.softmax(1)
    with bigsafe.override(mode=mode, limit=100):
        torch.testing.assert_close(x.softmax(1), expected)
    assert [event.action for event in events] == actions
    assert bigsafe.events()[len(bigsafe.events()) - len(events) :] == events


def test_strict_message_lists_the_remedies(events):
    out = torch.zeros(30, 10)
    with (
        bigsafe.override(mode="strict", limit=100),
        pytest.raises(bigsafe.IndexOverflowError) as caught,
    ):
        torch.cumsum(torch.ones(30, 10), 1, out=out)
    line = caught.tb.tb_lineno
    for part in ("aten.cumsum", "[30, 10]", "300, past the limit of 100", f"{__file__}:{line}"):
        assert part in str(caught.value)
    for part in ("fits is 10 on axis 0", "BIGSAFE_ALLOW=aten.cumsum", "BIGSAFE_MODE=repair"):
        assert part in str(caught.value)
    assert not out.any()
    assert [(event.op, event.action) for event in events] == [("aten.cumsum", "raised")]


def test_unrepairable_call_is_refused_but_reported_in_report_mode(events):
    x = torch.ones(2, 200)
    with bigsafe.override(limit=100):
        with pytest.raises(bigsafe.IndexOverflowError, match="no repair"):
            torch.fft.rfft(x)
        with bigsafe.override(mode="report"):
            torch.fft.rfft(x)
    assert [event.action for event in events] == ["raised", "reported"]


def test_error_pickles_and_holds_no_tensor():
    x = torch.ones(300)
    reference = weakref.ref(x)
    try:
        with bigsafe.override(mode="strict", limit=100):
            x.cummax(0)
    except OverflowError as caught:
        error = caught.with_traceback(None)
    del x
    gc.collect()
    copy = pickle.loads(pickle.dumps(error))
    assert reference() is None
    assert (type(copy), str(copy), copy.event) == (type(error), str(error), error.event)


@pytest.mark.parametrize("name", ["aten._softmax", "aten.softmax", "ATEN.*", "aten::_softmax"])
def test_allowed_op_runs_unchanged(name, events):
    with bigsafe.override(mode="strict", limit=10, allow=f"onnx.Conv,{name}"):
        assert torch.zeros(4, 20).softmax(1).sum().item() == pytest.approx(4)
    assert events == []


def test_events_are_frozen_and_bounded():
    with bigsafe.override(mode="report", limit=1):
        for _ in range(eventlog.MAX_RECENT_EVENTS + 5):
            torch.ones(2).cumsum(0)
    assert len(bigsafe.events()) == eventlog.MAX_RECENT_EVENTS
    assert bigsafe.events()[-1].shapes == ((2,), (2,))
    with pytest.raises(AttributeError):
        bigsafe.events()[-1].op = "other"


def test_failing_hook_is_logged_and_does_not_fail_the_call(monkeypatch, caplog):
    monkeypatch.setattr(eventlog, "_hooks", [])
    bigsafe.on_event(lambda event: 1 / 0)
    with bigsafe.override(limit=4):
        assert torch.ones(4, 2).cumsum(1).sum() == 12
    assert "ZeroDivisionError" in caplog.text


def test_logged_once_for_each_op_and_line(caplog):
    with caplog.at_level(logging.INFO, "bigsafe"), bigsafe.override(limit=4):
        for row_count in (3, 4, 5):
            torch.ones(row_count, 2).cumprod(1)
    assert len(caplog.records) == 1
