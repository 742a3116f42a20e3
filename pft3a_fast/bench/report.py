"""Measurements as tables, a plot and JSON."""

import dataclasses
import json
import platform
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from pft3a_fast.backend import native
from pft3a_fast.bench.cases import Measurement, Role
from pft3a_fast.bench.timing import Timing
from pft3a_fast.utils.files import PathLike, write_atomically

type Results = Sequence[Sequence[Measurement]]  # by case; the library's public call comes first in each

FORMAT_VERSION = 1
LEGEND = """Times are medians in microseconds. "Ours" is the public call; "our best" may be a replay, or skip autograd.
The speed-up is over the fastest exact baseline. A fitted baseline iterates in place of eigh, and was given the fewest
rounds that pass the check on this input. "Cost" is the adapter's time over the unadapted model's or, where it updates
weights, over an entropy-only step's."""

# Column headers and their format specifications. Text columns have none.
_CASE_COLUMNS = {
    "variant": "",
    **dict.fromkeys(["median, us", "p99", "back to back", "peak, MiB"], ",.1f"),
    "median / ours": ".2f",
    "calls": ",",
}
_SUMMARY_COLUMNS = {
    "job": "",
    "input": "",
    **dict.fromkeys(["ours", "our best", "best exact", "speed-up", "over fitted"], ",.1f"),
    "cost": ".2f",
    "": "",
}
_MARKERS = {Role.LIBRARY: "o", Role.EXACT_BASELINE: "s", Role.FITTED_BASELINE: "^", Role.LOWER_BOUND: "|"}


def describe_machine(device: torch.device, clock_name: str) -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    processors = re.findall(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "processor": processors[0] if processors else platform.processor(),
        "threads": torch.get_num_threads(),
        "clock": clock_name,
        "build": native.build_facts() | {"torch": str(torch.__version__)},  # creates no CUDA context
    }


def format_machine(machine: dict[str, Any]) -> str:
    fields = {name: value for name, value in machine.items() if name != "build"}
    fields |= {name: machine["build"][name] for name in ("cpu_instructions", "compiler", "torch")}
    return "; ".join(f"{name}: {value}" for name, value in fields.items())


def _format_table(column_formats: dict[str, str], rows: Sequence[Sequence[Any]]) -> str:
    """Return a Markdown table that is also aligned as plain text."""
    columns = []
    for (header, spec), values in zip(column_formats.items(), zip(*rows, strict=True), strict=True):
        cells = [header, *("" if value is None else format(value, spec) for value in values)]
        width = max(3, *map(len, cells))
        cells.insert(1, "-" * (width - 1) + (":" if spec else "-"))
        columns.append([cell.rjust(width) if spec else cell.ljust(width) for cell in cells])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))


def _format_case_name(case: Sequence[Measurement]) -> str:
    return f"{case[0].job}: {case[0].input}"


def _list_medians(case: Sequence[Measurement], role: Role) -> list[float]:
    return [measurement.timing.median for measurement in case if measurement.timing and measurement.role is role]


def format_case_table(case: Sequence[Measurement]) -> str:
    public_median = _list_medians(case, Role.LIBRARY)[0]
    rows: list[list[Any]] = []
    for measurement in case:
        if timing := measurement.timing:
            peak_mib = None if measurement.peak_bytes is None else measurement.peak_bytes / 2**20
            latencies = [timing.median, timing.p99, timing.back_to_back]
            rows.append([measurement.variant, *latencies, peak_mib, timing.median / public_median, timing.calls])
    failures = [f"{failed.variant} was not timed: {failed.failure}" for failed in case if failed.failure]
    return "\n\n".join([_format_case_name(case), _format_table(_CASE_COLUMNS, rows), *failures])


def _summarize_case(case: Sequence[Measurement]) -> list[Any]:
    library_medians = _list_medians(case, Role.LIBRARY)
    public_median = library_medians[0]
    exact_median = min(_list_medians(case, Role.EXACT_BASELINE), default=None)
    fitted_median = min(_list_medians(case, Role.FITTED_BASELINE), default=None)
    speedups = [median and median / public_median for median in (exact_median, fitted_median)]
    flag = "SLOWER" if any(speedup is not None and speedup < 1 for speedup in speedups) else ""
    lower_bounds = _list_medians(case, Role.LOWER_BOUND)
    cost = public_median / lower_bounds[-1] if lower_bounds else None  # the last is closest to the adapter's job
    return [case[0].job, case[0].input, public_median, min(library_medians), exact_median, *speedups, cost, flag]


def format_summary_table(results: Results) -> str:
    return f"{_format_table(_SUMMARY_COLUMNS, [_summarize_case(case) for case in results])}\n\n{LEGEND}"


def write_markdown(path: PathLike, machine: dict[str, Any], results: Results) -> None:
    sections = ["# Timings", format_machine(machine), format_summary_table(results), "## Every variant"]
    sections += map(format_case_table, results)
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("\n\n".join(sections) + "\n", encoding="utf-8")


def write_json(path: PathLike, machine: dict[str, Any], results: Results) -> None:
    measurements = [dataclasses.asdict(measurement) for case in results for measurement in case]
    document = {"version": FORMAT_VERSION, "machine": machine, "measurements": measurements}
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(document, indent=1))


def write_plot(path: PathLike, machine: dict[str, Any], results: Results) -> None:
    """Plot a row per case, with a marker at each variant's median and an error bar to its 99th percentile."""
    from matplotlib.figure import Figure

    series: dict[tuple[str, Role], dict[int, Timing]] = {}  # by variant, then by case index
    for case_index, case in enumerate(results):
        for measurement in case:
            if measurement.timing:
                series.setdefault((measurement.variant, measurement.role), {})[case_index] = measurement.timing

    figure = Figure(figsize=(12, 1.8 + 0.3 * len(results)), layout="constrained")
    axes = figure.subplots()
    for (name, role), timings in series.items():
        medians = [timing.median for timing in timings.values()]
        errors = [[0.0] * len(timings), [timing.p99 - timing.median for timing in timings.values()]]
        axes.errorbar(medians, list(timings), xerr=errors, fmt=_MARKERS[role], elinewidth=0.5, mew=2, label=name)
    axes.set_yticks(range(len(results)), [_format_case_name(case) for case in results])
    axes.set(xscale="log", xlabel="microseconds a call: median, and a line to p99", ylim=(len(results) - 0.5, -0.5))
    hardware = machine["device"]
    if hardware == "cpu":
        hardware = f"{machine['processor']}, threads: {machine['threads']}"
    axes.set_title(f"{hardware}; torch {torch.__version__}")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=4)
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, dpi=120)
