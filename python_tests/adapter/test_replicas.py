"""Two gloo processes on loopback."""

import datetime
import math
import os
import subprocess
import sys
import time
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import simulated_cuda, toy

from pft3a_fast import PFT3A

pytestmark = pytest.mark.slow


def get_shared_state(adapter):
    weights = {name: value for name, value in adapter.state_dict().items() if name.startswith("network.")}
    return weights | {
        name: torch.tensor(adapter.diagnostics()[name]) for name in ("steps", "predicted_shares", "correction")
    }


def run_scenario(rank):
    """Each replica sees its own rows. Returns its state after each phase."""
    adapter = PFT3A.paper(toy.build_model(), lr=1e-2, process_group=dist.new_group(backend="gloo"))
    results = {}
    batches = toy.sample_batches(*[256] * 12, seed=rank, shift=0.1 + 0.4 * rank)
    adapter(batches[0])
    adapter.synchronize()
    results["one round"] = get_shared_state(adapter)

    batches[1][3] = math.nan if rank else 0
    adapter(batches[1])
    adapter.synchronize()
    results["bad row"] = get_shared_state(adapter), adapter.diagnostics()

    if rank == 0:  # the other replica gets no traffic, and meets this one only after it has answered everything
        toy.serve_batches(adapter, batches[2:8])
    dist.barrier()
    adapter.synchronize()
    results["uneven"] = get_shared_state(adapter), adapter.diagnostics()

    for name in ("eager", "replayed"):
        with pytest.MonkeyPatch.context() as patch:
            if name == "replayed":
                simulated_cuda.install(patch)
            (source,) = toy.sample_batches(1024, shift=0, seed=7)
            default = PFT3A(
                toy.build_model(), source_rows=source, lr=1e-2, process_group=dist.new_group(backend="gloo")
            )
            for x in toy.sample_batches(*[512] * 4, seed=rank, shift=0.5):
                default(x)
                default.synchronize()
            results[name] = get_shared_state(default), default.diagnostics()

    if rank == 0:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(3000):
                assert adapter(batches[8]).isfinite().all()
                if caught:
                    break
                time.sleep(0.01)
            before = adapter.diagnostics()["updates"]
            toy.serve_batches(adapter, batches[9:])
        results["alone"] = [str(warning.message) for warning in caught], adapter.diagnostics()["updates"] - before
    return results


@pytest.fixture(scope="module")
def replicas(tmp_path_factory):
    directory = tmp_path_factory.mktemp("replicas")
    paths = os.pathsep.join(filter(None, [str(Path(toy.__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": paths}
    workers = [subprocess.Popen([sys.executable, __file__, str(rank), directory], env=environment) for rank in (0, 1)]
    try:
        assert [worker.wait(120) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    return [torch.load(directory / f"{rank}.pt", weights_only=True) for rank in (0, 1)]


def test_round_applies_mean_statistics(replicas):
    first, second = (results["one round"] for results in replicas)
    toy.assert_same_state(first, second)
    priors = []
    for rank in (0, 1):
        alone = PFT3A.paper(toy.build_model())
        alone(*toy.sample_batches(256, seed=rank, shift=0.1 + 0.4 * rank))
        priors.append(get_shared_state(alone)["predicted_shares"])
    torch.testing.assert_close(first["predicted_shares"], sum(priors) / 2, rtol=0, atol=1e-6)
    assert not torch.equal(first["network.model.0.weight"], toy.build_model()[0].weight)


def test_round_ignores_non_finite_gradient(replicas):
    (first, diagnostics), (second, _) = (results["bad row"] for results in replicas)
    toy.assert_same_state(first, second)
    assert diagnostics["updates"] == 2


def test_idle_replica_delays_no_output(replicas):
    (first, diagnostics), (second, _) = (results["uneven"] for results in replicas)
    toy.assert_same_state(first, second)
    assert diagnostics["replicas"]["unshared_batches"] == 5 and diagnostics["steps"] == 3


def test_replicas_share_default_rule(replicas):
    (eager, diagnostics), (replayed, replayed_facts) = replicas[0]["eager"], replicas[0]["replayed"]
    assert (
        diagnostics["steps"] == 4
        and diagnostics["updates"] >= 3
        and diagnostics["shift"] != "none"
        and replayed_facts["graph"]
    )
    for name, state in (("eager", eager), ("replayed", replayed)):
        toy.assert_same_state(*({**s, "correction": 0} for s in (state, replicas[1][name][0])))  # the cap is local
    toy.assert_same_state(eager, replayed)


def test_surviving_replica_adapts_alone(replicas):
    messages, updates = replicas[0]["alone"]
    assert len(messages) == 1 and "adapts alone" in messages[0] and updates == 3


if __name__ == "__main__":
    rank, directory = int(sys.argv[1]), Path(sys.argv[2])
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{directory}/store", timeout, world_size=2, rank=rank)
    torch.save(run_scenario(rank), directory / f"{rank}.pt")
    os._exit(0)  # for the second replica this is its death
