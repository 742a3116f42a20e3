import functools
import json
import math
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

from pft3a_fast import ops
from pft3a_fast.bench import baselines, operators, report, timing
from pft3a_fast.bench.cases import Measurement, ResultMismatchError, Role
from pft3a_fast.bench.suite import list_cases
from pft3a_fast.cli import main
from pft3a_fast.utils.synthetic import synthetic

CPU = torch.device("cpu")
FLAT_INPUT = operators.SyntheticInput(200, 24, decay=0)
OPERATORS = ["objective", "entropy", "percentile_threshold", "masked_moments", "top_eigh", "projected_kl"]


@pytest.fixture(autouse=True)
def restore_thread_count():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def run_bench(device, *arguments):
    main(["bench", "--device", device.type, "--no-compile", "--seconds", "0.001", *map(str, arguments)])


@pytest.mark.slow
def test_bench_writes_consistent_reports(device, tmp_path, capsys):
    files = "--json", tmp_path / "b.json", "--plot", tmp_path / "b.png", "--markdown", tmp_path / "b.md"
    run_bench(device, "--only", "backward", " 64x8", *files)
    rows = json.loads((tmp_path / "b.json").read_text())["measurements"]
    assert {row["job"].partition(",")[0] for row in rows} == {"objective", "masked_moments", "top_eigh", "projected_kl"}
    assert [row["failure"] for row in rows] == [None] * len(rows)
    assert all(0 < row["timing"]["best"] <= row["timing"]["median"] <= row["timing"]["p99"] for row in rows)
    assert (tmp_path / "b.png").read_bytes().startswith(b"\x89PNG")
    printed = capsys.readouterr().out
    written = (tmp_path / "b.md").read_text()
    assert f"torch: {torch.__version__}" in written
    assert f"{rows[0]['timing']['median']:,.1f} |" in written
    assert {line for line in printed.splitlines() if line} < set(written.splitlines())


def test_case_list_starts_with_main_figures():
    first, second, *_ = (case.name for case in list_cases(CPU))
    assert first == "objective, forward + backward: real mlp"
    assert second.startswith("adapter")


@pytest.mark.slow
def test_bench_skips_case_with_missing_package():
    blocked_modules = "tabulate", "matplotlib", "pandas", "sklearn", "rtdl_revisiting_models", "tab_transformer_pytorch"
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({blocked_modules})); from pft3a_fast.cli import main; main()"
    )
    arguments = [
        "bench",
        "--device",
        "cpu",
        "--no-compile",
        "--seconds",
        "0.001",
        "--only",
        "objective",
        "back",
        "_transf",
    ]
    printed = subprocess.run(
        [sys.executable, "-c", script, *arguments], check=True, capture_output=True, text=True
    ).stdout
    assert "real ft_transformer is skipped, as the package rtdl_revisiting_models is not installed" in printed
    assert "| real tab_transformer |" in printed


@pytest.mark.slow
def test_bench_reads_input_file(tmp_path, capsys):
    logits, features = synthetic(30, 40, 3)
    path = tmp_path / "custom.safetensors"
    save_file({"logits": logits, "features": features.half()}, path)
    run_bench(CPU, "--inputs", path, "--only", "objective", "file custom")
    assert "not timed" not in capsys.readouterr().out


@pytest.mark.parametrize("features", [{}, {"features": torch.full((30, 40), math.inf)}])
def test_bench_rejects_invalid_input_file(tmp_path, features):
    path = tmp_path / "custom.safetensors"
    save_file({"logits": torch.zeros(30, 3), **features}, path)
    with pytest.raises(SystemExit, match=r"finite `logits` .* got .*'logits': \[30, 3\]"):
        run_bench(CPU, "--inputs", path)


@pytest.mark.slow
def test_bench_times_every_adapter_variant(device, capsys):
    run_bench(device, "--only", "adapter", "mlp")
    printed = capsys.readouterr().out
    assert "entropy-only step" in printed
    assert "not timed" not in printed


def test_bench_exits_on_library_mismatch(monkeypatch):
    monkeypatch.setattr(ops, "projected_kl", lambda *arguments, original=ops.projected_kl: 1.01 * original(*arguments))
    with pytest.raises(SystemExit, match="pft3a_fast fails its check in projected_kl"):
        run_bench(CPU, "--only", "projected_kl", " 64x8")


@pytest.mark.slow
def test_bench_reports_baseline_mismatch(monkeypatch, capsys):
    monkeypatch.setattr(baselines.TorchBaseline, "projected_kl", lambda self, x, *_: x.sum() * math.nan)
    run_bench(CPU, "--only", "projected_kl", " 64x8")
    assert "PyTorch was not timed: the relative error must be at most 0.001, got nan" in capsys.readouterr().out


def make_measurement(role, latency):
    return Measurement("job", "input", role, role, timing.Timing(1, latency, latency, latency, latency))


@pytest.mark.parametrize(("latency", "is_slower"), [(11.0, True), (9.0, False)])
def test_summary_flags_case_slower_than_baseline(latency, is_slower):
    case = [make_measurement(Role.LIBRARY, latency), make_measurement(Role.EXACT_BASELINE, 10.0)]
    assert ("SLOWER" in report.format_summary_table([case])) == is_slower


def test_summary_divides_cost_by_last_lower_bound():
    lower_bounds = [make_measurement(Role.LOWER_BOUND, latency) for latency in (10.0, 30.0)]
    assert " 1.10 |" in report.format_summary_table([[make_measurement(Role.LIBRARY, 33.0), *lower_bounds]])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--only", "nothing"], "--only must match a case"),
        (["--plot", "b.txt"], "--plot must end in"),
        (["--json", "missing/b.json"], "cannot write missing/b.json"),
        (["--inputs", __file__], "must be safetensors"),
        (["--device", "cuda:99"], "device 'cuda:99' is not available"),
        (["--threads", "0"], "must be above 0"),
        (["--cpu-time", "--threads", "2"], "--cpu-time needs"),
    ],
)
def test_bench_rejects_invalid_options(arguments, message):
    with pytest.raises(SystemExit, match=message):
        run_bench(CPU, *arguments)


def test_case_list_has_unique_names():
    for device in (CPU, torch.device("cuda", 0)):
        names = [(case.name, variant.name) for case in list_cases(device) for variant in case.variants]
        assert len(set(names)) == len(names)


@pytest.mark.parametrize("name", OPERATORS)
def test_replayed_workloads_pass_verification_without_host_sync(simulated_capture, name):
    benchmark = operators.OperatorBenchmark(name, FLAT_INPUT, name != "top_eigh", CPU)
    library = benchmark.build_workload(ops, replayed=True)
    baseline = benchmark.build_fitted_workload(baselines.solve_by_repeated_squaring, static_shapes=True, replayed=True)
    torch.testing.assert_close(library()[0], baseline()[0], rtol=2e-3, atol=1e-5)


@pytest.mark.parametrize("name", ["objective", "top_eigh"])
def test_unconverged_baseline_fails_verification(name):
    benchmark = operators.OperatorBenchmark(name, FLAT_INPUT, name != "top_eigh", CPU)
    solver = functools.partial(baselines.solve_by_repeated_squaring, iteration_count=1)
    with pytest.raises(ResultMismatchError):
        benchmark.build_workload(baselines.TorchBaseline(True, solver))
