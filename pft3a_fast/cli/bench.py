"""`pft3a bench`"""

import argparse
import importlib
import math
import time
from pathlib import Path

import torch

from pft3a_fast.bench import Case, FileInput, list_cases, measure_case, prepare_device, report
from pft3a_fast.utils.devices import add_device_argument, choose_device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device_argument(parser)
    parser.add_argument("--full", action="store_true", help="every case; the default selection takes a minute")
    parser.add_argument("--only", metavar="TEXT", nargs="+", help="the grid's cases whose name contains every TEXT")
    parser.add_argument(
        "--inputs", type=Path, nargs="+", default=[], metavar="FILE", help="safetensors of your own logits and features"
    )
    parser.add_argument("--list", action="store_true", help="print the names of the chosen cases, and stop")
    parser.add_argument(
        "--compile",
        action=argparse.BooleanOptionalAction,
        help="time torch.compile, which takes seconds a case to start (default: only in the first case)",
    )
    parser.add_argument("--threads", type=int, default=1, help="CPU threads (default: 1)")
    parser.add_argument("--seconds", type=float, default=0.3, help="timing per variant (default: 0.3)")
    parser.add_argument(
        "--cpu-time", action="store_true", help="on a busy machine: count only the time that this thread runs"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every measurement here")
    parser.add_argument("--markdown", type=Path, metavar="FILE", help="write the tables here, with the hardware")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="write a plot here: .png, .svg or .pdf")


def _check_options(args: argparse.Namespace, device: torch.device) -> None:
    """Validate `args` before any measurement starts."""
    if args.threads < 1 or not 0 < args.seconds < math.inf:
        raise ValueError(f"--threads and --seconds must be above 0, got {args.threads} and {args.seconds}")
    if args.cpu_time and (device.type, args.threads) != ("cpu", 1):
        raise ValueError(f"--cpu-time needs --device cpu and --threads 1, got {device} and {args.threads}")
    if args.plot and args.plot.suffix not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--plot must end in .png, .svg or .pdf, got {args.plot}")
    if args.plot:
        importlib.import_module("matplotlib")
    for path in args.inputs:
        FileInput(path).load_tensors()
    for path in filter(None, (args.json, args.markdown, args.plot)):
        if not path.parent.is_dir() or path.is_dir():
            raise OSError(f"cannot write {path}: it must be a file in an existing directory")


def _select_cases(args: argparse.Namespace, device: torch.device) -> list[Case]:
    cases = list_cases(device, [FileInput(path) for path in args.inputs])
    if not args.only:
        return [case for case in cases if case.is_quick or args.full]
    cases = [case for case in cases if all(text in case.name for text in args.only)]
    if not cases:
        raise ValueError(f"--only must match a case that `pft3a bench --full --list` prints, got {args.only}")
    return cases


def run(args: argparse.Namespace) -> None:
    device = choose_device(args.device)
    _check_options(args, device)
    cases = _select_cases(args, device)
    if args.list:
        print("\n".join(case.name for case in cases))
        return
    prepare_device(device)
    torch.set_num_threads(args.threads)
    clock = time.thread_time if args.cpu_time else time.perf_counter
    machine = report.describe_machine(device, "CPU time" if args.cpu_time else "wall")
    print(report.format_machine(machine), flush=True)

    results = []
    for case in cases:
        with_compiler = case is cases[0] if args.compile is None else args.compile
        try:
            results.append(measure_case(case, device, args.seconds, clock, with_compiler))
        except ModuleNotFoundError as error:
            print(f"\n{case.name} is skipped, as the package {error.name} is not installed", flush=True)
            continue
        print(f"\n{report.format_case_table(results[-1])}", flush=True)
        for path, write_report in ((args.json, report.write_json), (args.markdown, report.write_markdown)):
            if path:  # after every case, so that an interrupted run keeps its results
                write_report(path, machine, results)
    if not results:
        raise ValueError('every chosen case was skipped. In the project\'s directory, run: pip install ".[bench]"')
    print(f"\n{report.format_summary_table(results)}")
    if args.plot:
        report.write_plot(args.plot, machine, results)
