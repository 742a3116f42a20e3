import pytest

from pft3a_fast.graphs import HostSyncGuard


@pytest.fixture
def simulated_capture(monkeypatch):
    """Replace `capture_graph` with a CPU warm-up that raises on any host synchronization."""

    def simulate_capture(workload):
        with HostSyncGuard():
            for _ in range(3):
                workload()
        return workload

    monkeypatch.setattr(HostSyncGuard, "is_on_device", staticmethod(lambda tensor: True))
    for module in ("operators", "steps"):
        monkeypatch.setattr(f"pft3a_fast.bench.{module}.capture_graph", simulate_capture)
