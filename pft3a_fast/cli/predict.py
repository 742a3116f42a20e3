"""`pft3a predict`"""

import argparse
import contextlib
import dataclasses
from pathlib import Path
from typing import Any

from pft3a_fast.cli.table_options import (
    add_column_list,
    add_shared_arguments,
    build_csv_format,
    check_distinct_paths,
    parse_positive_integer,
    print_note,
)
from pft3a_fast.correction import STEP_ROWS
from pft3a_fast.tables import (
    CsvFormat,
    PredictionJob,
    Predictor,
    Report,
    TableEncoder,
    TableFile,
    TableModel,
    check_plot_path,
    draw_report,
    find_columns,
    format_names,
)
from pft3a_fast.utils.devices import choose_device
from pft3a_fast.utils.errors import InputError
from pft3a_fast.utils.files import write_atomically


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="a file that pft3a fit wrote")
    parser.add_argument("target", type=Path, help="the table to predict, CSV or Parquet")
    parser.add_argument("--out", required=True, type=Path, metavar="FILE", help="predictions; Parquet if .parquet")
    add_column_list(parser, "--keep", "columns to copy to the output, such as an ID")
    parser.add_argument("--state", type=Path, metavar="FILE", help="resume from this file if it exists, and update it")
    parser.add_argument("--feedback", type=Path, metavar="FILE", help="recent labelled rows, in the target's format")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="plot the adaptation: .png, .svg or .pdf")
    parser.add_argument("--report", type=Path, metavar="FILE", help="write the diagnostics as JSON")
    parser.add_argument(
        "--batch-size", type=parse_positive_integer, default=1024, metavar="ROWS", help="per step (default: 1024)"
    )
    parser.add_argument(
        "--realign",
        nargs="*",
        action="extend",
        metavar="COLUMN",
        help="always undo the offset and scale of these stationary columns; without names, of all numeric columns",
    )
    parser.add_argument("--no-adapt", action="store_true", help="write the unadapted model's predictions")
    add_shared_arguments(parser)


def run(args: argparse.Namespace) -> None:
    # Outputs are renamed in reverse order, after all are written. The state is last, so a failed run can be repeated.
    output_paths = {"--state": args.state, "--plot": args.plot, "--report": args.report, "--out": args.out}
    _check_arguments(args, output_paths)
    model = TableModel.load(args.model)
    model.encoder = model.encoder.with_notation(args.decimal, args.missing)
    csv = dataclasses.replace(build_csv_format(args), decimal=model.encoder.notation.decimal)
    predictor = _build_predictor(args, model)
    target = TableFile(args.target, csv, model.encoder.names)
    job = PredictionJob(
        model, predictor, target, keep=args.keep, adapt=not args.no_adapt, always_compare=bool(args.plot)
    )

    with contextlib.ExitStack() as stack:
        staged_paths = {
            flag: stack.enter_context(write_atomically(path)) for flag, path in output_paths.items() if path
        }
        feedback_counts = _send_feedback(job, args.feedback, csv, model) if args.feedback else None
        job.write_predictions(staged_paths["--out"])
        diagnostics = predictor.adapter.diagnostics()
        if args.plot:
            draw_report(job.report, model.source_prior, args.target.name).savefig(staged_paths["--plot"], dpi=130)
        if args.report:
            staged_paths["--report"].write_text(job.report.format_json(diagnostics))
        if args.state:
            predictor.adapter.save(staged_paths["--state"])

    print(f"Wrote {job.row_count:,} predictions to {args.out}")
    if feedback_counts:
        _print_feedback(args.feedback, *feedback_counts, diagnostics)
    if not args.no_adapt:
        _print_verdict(diagnostics, job.report)
    if job.report.labeled_row_count:
        print(job.report.format_scores(["unadapted"] if args.no_adapt else job.report.methods))
    for message in job.build_notes():
        print_note(*message)


def _check_arguments(args: argparse.Namespace, output_paths: dict[str, Path | None]) -> None:
    check_distinct_paths(
        {"the model": args.model, "the target": args.target, "--feedback": args.feedback}, output_paths
    )
    if args.no_adapt and (args.state or args.feedback or args.plot or args.report or args.realign is not None):
        raise ValueError("--no-adapt cannot be combined with --state, --feedback, --plot, --report or --realign")
    if args.plot:
        check_plot_path(args.plot)


def _resolve_realign(names: list[str] | None, encoder: TableEncoder) -> bool | list[str]:
    """Return the adapter's `realign` option. Names are in the model's order, so that a saved state does not vary."""
    if not names:
        return names is not None
    numeric_names = [column.name for column in encoder.numeric_columns.values()]
    indices = find_columns(names, numeric_names, required=False)
    if unknown_names := [name for name in names if name not in indices]:
        raise ValueError(
            f"--realign must name numeric columns of the model ({format_names(numeric_names)}), "
            f"got {format_names(unknown_names)}"
        )
    return [numeric_names[index] for index in sorted(indices.values())]


def _build_predictor(args: argparse.Namespace, model: TableModel) -> Predictor:
    options = model.build_adapter_options() | {"realign": _resolve_realign(args.realign, model.encoder)}
    predictor = Predictor(model.network, choose_device(args.device), args.batch_size, **options)
    if args.state and args.state.exists():
        try:
            predictor.adapter.load(args.state)
        except ValueError as error:
            advice = "A state requires the model and the --realign that created it. Name a new --state file to restart"
            raise ValueError(f"{error}. {advice}") from error
    return predictor


def _send_feedback(job: PredictionJob, path: Path, csv: CsvFormat, model: TableModel) -> tuple[int, int]:
    try:
        return job.send_feedback(TableFile(path, csv, model.encoder.names))
    except InputError as error:
        advice = ". Format options apply to both files, so the --feedback file must have the target's format"
        raise InputError(*error.args, advice) from error


def _print_feedback(path: Path, sent_count: int, total_count: int, diagnostics: dict[str, Any]) -> None:
    rows = f"{total_count:,} labelled rows of {path}"
    if sent_count < total_count:
        rows = f"a random {sent_count:,} of the {rows}"
    if not sent_count or not diagnostics["feedback"]:
        print_note(f"{path} has no usable labelled row")
    elif not diagnostics["feedback"]["fair_sample"]:
        print(f"Scored {rows}, but did not learn from them: they are not a fair sample of the target")
    elif not diagnostics["steps"]:
        print(f"Scored {rows}. They take effect at the first step")
    else:
        print(f"Learned from {rows}")


def _print_verdict(diagnostics: dict[str, Any], report: Report) -> None:
    if not diagnostics["steps"]:
        print_note(f"nothing was adapted: a step needs {STEP_ROWS} distinct rows. With --state, small runs accumulate")
        return
    print(f"Shift: {diagnostics['shift']}. {diagnostics['explanation']}")
    verdict_proportions = report.compute_verdict_proportions()
    if len(verdict_proportions) > 1:
        print("  along the stream:", ", ".join(f"{name} {value:.0%}" for name, value in verdict_proportions.items()))
    if diagnostics["moved_columns"]:
        print(f"  moved most: {format_names(diagnostics['moved_columns'])}")
    if report.repaired_columns:
        print(f"  repaired: {format_names(report.repaired_columns)}")
    if diagnostics["shift"] == "label shift":
        print("  estimated classes:", _format_target_prior(diagnostics, report))
    if diagnostics["estimated_accuracy"] is not None:
        print(f"  estimated accuracy: {diagnostics['estimated_accuracy']:.1%}")
    print(f"  steps: {diagnostics['steps']:,}; last correction: {diagnostics['strength']:.2f} logits")


def _format_target_prior(diagnostics: dict[str, Any], report: Report) -> str:
    estimates = [
        f"{name!r} {value:.1%}" for name, value in zip(report.classes, diagnostics["target_prior"], strict=True)
    ]
    for index, (low, high) in enumerate(diagnostics["target_prior_interval"] or []):
        estimates[index] += f" ({low:.1%} to {high:.1%})"
    return ", ".join(estimates)
