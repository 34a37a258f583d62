"""`status()` as Prometheus metrics. Needs prometheus-client."""

from collections.abc import Iterator

from prometheus_client import registry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from bigsafe.guard_status import status


class Collector(registry.Collector):
    """For ``prometheus_client.REGISTRY.register``. It reports on the current process."""

    def collect(self) -> Iterator[Metric]:
        snapshot = status()
        events = CounterMetricFamily(
            "bigsafe_events", "Calls that passed a limit.", labels=["op", "action"]
        )
        states = GaugeMetricFamily(
            "bigsafe_guard", "1, with each guard's state.", labels=["runtime", "state", "mode"]
        )
        gaps = GaugeMetricFamily(
            "bigsafe_gaps", "Things that a guard met and could not check.", labels=["runtime"]
        )
        for labels, count in snapshot.counts.items():
            events.add_metric(labels, count)
        for runtime, guard in snapshot.guards.items():
            states.add_metric([runtime, guard.state, snapshot.mode], 1)
            gaps.add_metric([runtime], len(guard.gaps))
        yield from (events, states, gaps)
