"""`pft3a study`"""

import argparse
import pkgutil
from pathlib import Path
from typing import Any

import pandas as pd

from pft3a_fast.backbones import BACKBONES, load_published
from pft3a_fast.cli.table_options import add_column_list, add_shared_arguments, build_csv_format, print_note
from pft3a_fast.datasets import (
    HELD_OUT_TASKS,
    PAPER_TASKS,
    PUBLIC_TASKS,
    Task,
    find_task,
    from_tables,
    list_public_tasks,
)
from pft3a_fast.study import METHODS, PARTS, STREAMS, Grid, Settings, run_study, write_report
from pft3a_fast.tables import TableEncoder

# Defaults, where they differ from those of Grid.
_PUBLIC_GRID = {"backbones": ["mlp", "trees"], "parts": ["comparison", "ablation"], "seeds": 1, "streams": STREAMS}
_QUICK_GRID = {
    "methods": ["oracle", "pft3a", "pft3a_rows", "pft3a_labelled_rows"],
    "parts": ["comparison"],
    "seeds": 1,
    "streams": ["shifted", "unshifted", "label_shift", "wrong_unit", "chronological", "selected", "rare_tripled"],
}
_PUBLIC_MAX_ROWS = 4096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    tasks_help = (
        "adult (built in, and the default); public (the public benchmark) or one of its tasks; a TableShift name, such "
        f"as {', '.join(PAPER_TASKS)}; the path of an export or of FICO's HELOC file; "
        "a directory of source.* and target.*"
    )
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=tasks_help)
    parser.add_argument("--out", type=Path, default="study", help="directory for results, or to resume; default: study")
    parser.add_argument("--list", action="store_true", help="print the public tasks and their credits, and stop")
    parser.add_argument("--quick", action="store_true", help="the README's table: the default, on an MLP")

    data = parser.add_argument_group("data")
    data.add_argument("--data", default=".", metavar="DIRECTORY", help="TableShift's cache, or where FICO's file is")
    data.add_argument(
        "--tables",
        nargs=2,
        action="append",
        default=[],
        metavar=("SOURCE", "TARGET"),
        help="a task from two labelled files",
    )
    data.add_argument("--label", default="label", help="the class column of tables; default: label")
    for kind in ("categorical", "numeric", "ignore"):
        add_column_list(parser, f"--{kind}", "for tables, as in pft3a fit")

    grid = parser.add_argument_group("grid", "These may change between runs on one directory. MODULE:NAME is your own.")
    backbones_help = (
        f"{', '.join(BACKBONES)}, trees or MODULE:NAME; default: mlp, with trees for public, none with --weights"
    )
    grid.add_argument("--backbones", nargs="+", metavar="NAME", help=backbones_help)
    grid.add_argument("--weights", nargs="+", type=Path, default=[], metavar="FILE", help="trained TableShift models")
    grid.add_argument("--methods", nargs="+", metavar="NAME", help=f"or MODULE:NAME; default: {' '.join(METHODS)}")
    streams_help = f"{', '.join(STREAMS)}; default: the first two, or all for public"
    grid.add_argument("--streams", nargs="+", choices=STREAMS, metavar="NAME", help=streams_help)
    grid.add_argument("--parts", nargs="+", choices=PARTS, help="default: all, or the first two for public")
    grid.add_argument("--seeds", type=int, help=f"how many; default: {Grid.seeds}, or 1 for public")
    grid.add_argument("--redo", nargs="+", default=[], metavar="METHOD", help="delete their stored runs")

    settings = parser.add_argument_group("settings", "These must stay the same on one directory.")
    settings.add_argument("--batch-size", type=int, default=Settings.batch_size, help="default: %(default)s")
    settings.add_argument("--keep-order", action="store_true", help="serve the rows in their given order, unshuffled")
    settings.add_argument("--max-rows", type=int, help=f"of each split; default: all, or {_PUBLIC_MAX_ROWS} for public")
    settings.add_argument("--epochs", type=int, default=Settings.epochs, help="the maximum; default: %(default)s")
    add_shared_arguments(parser)


def run(args: argparse.Namespace) -> None:
    if args.list:
        print(list_public_tasks())
        return
    public_names = HELD_OUT_TASKS if args.quick else PUBLIC_TASKS
    names = [name for argument in args.tasks for name in (public_names if argument == "public" else [argument])]
    is_public = bool(names) and set(names) <= set(PUBLIC_TASKS)
    max_rows = _PUBLIC_MAX_ROWS if is_public and args.max_rows is None else args.max_rows
    settings = Settings(args.batch_size, not args.keep_order, max_rows, args.epochs, args.device)
    grid = _build_grid(args, is_public)
    tasks = [_load_task(name_or_paths, args) for name_or_paths in [*names, *args.tables] or ["adult"]]

    results = run_study(tasks, args.out, grid, settings, redo=args.redo)
    report_path = write_report(results, args.out)
    print("Change from the unadapted model, as mean / worst: points of accuracy or recall, or cost per 100 rows")
    if args.quick:
        _print_table(results.tabulate_summary())
    else:
        for name, group in results.split_by_group().items():
            _print_table(group.ranking().rename_axis(columns=name))
            _print_table(group.tabulate_threshold_changes().rename_axis(columns=name))
    print(f"\nReport: {report_path}\nResults: {report_path.with_name('results.json')}")


def _print_table(table: pd.DataFrame) -> None:
    if not table.empty:
        print(f"\n{table.rename_axis(index=[None] * table.index.nlevels).to_string(na_rep='')}")


def _build_grid(args: argparse.Namespace, is_public: bool) -> Grid:
    models = {_get_model_name(path): load_published(path) for path in args.weights}
    if len(models) < len(args.weights):
        raise ValueError(f"--weights must have different file names, got {', '.join(map(str, args.weights))}")
    options: dict[str, Any] = {"models": models}
    if args.quick:
        options |= _QUICK_GRID
    elif is_public:
        options |= _PUBLIC_GRID
    if models:
        options["backbones"] = []
    if args.seeds is not None:
        options["seeds"] = args.seeds
    for name in ("backbones", "methods", "parts", "streams"):
        if (values := getattr(args, name)) is not None:
            options[name] = [_import_object(value) if ":" in value else value for value in values]
    return Grid(**options)


def _import_object(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"{name} must name an object in a module on PYTHONPATH: {error}") from error


def _get_model_name(path: Path) -> str:
    """Prefix the directory's name to checkpoint.pt, which is what all of FTAT's files are called."""
    return f"{path.resolve().parent.name}_{path.stem}" if path.stem == "checkpoint" else path.stem


def _load_task(name_or_paths: str | list[str], args: argparse.Namespace) -> Task:
    encoder = TableEncoder(args.categorical, args.numeric, args.ignore)
    options = {"label": args.label, "encoder": encoder, "csv": build_csv_format(args)}
    if isinstance(name_or_paths, str):
        task = find_task(name_or_paths, args.data, **options)
    else:
        source, target = map(Path, name_or_paths)
        task = from_tables(source, target, name=f"{source.stem} to {target.stem}", **options)
    for column, reason in getattr(encoder, "left_out_", {}).items():
        print_note(f"{task.name}: the column {column!r} is left out ({reason})")
    return task
