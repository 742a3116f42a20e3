"""`pft3a fit`"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from tqdm import tqdm

from pft3a_fast.backbones import BACKBONES, select_held_out_indices
from pft3a_fast.cli.table_options import (
    add_column_list,
    add_shared_arguments,
    build_csv_format,
    check_distinct_paths,
    parse_positive_integer,
    print_note,
)
from pft3a_fast.tables import (
    HEADER_ADVICE,
    MISSING_WORDS,
    NUMBER_PATTERN,
    Report,
    TableEncoder,
    TableFile,
    TableModel,
    encode_labels,
    find_classes,
    format_names,
)
from pft3a_fast.tables.labels import ClassName
from pft3a_fast.tables.model import compute_logits
from pft3a_fast.utils.errors import InputError, Option
from pft3a_fast.utils.files import write_atomically

_MAX_PRINTED_NAMES = 50


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, help="the labelled table, CSV or Parquet")
    parser.add_argument("--label", required=True, metavar="COLUMN", help="the column of classes to predict")
    parser.add_argument("--out", required=True, type=Path, metavar="MODEL", help="the model file to write")
    add_column_list(parser, "--categorical", "columns to read as categories, such as numeric codes")
    add_column_list(parser, "--numeric", "columns to read as numbers, overriding type inference")
    add_column_list(parser, "--ignore", "columns to leave out")
    parser.add_argument("--backbone", choices=list(BACKBONES), default="mlp", help="default: mlp")
    parser.add_argument("--epochs", type=parse_positive_integer, default=100, help="the maximum, with early stopping")
    parser.add_argument("--seed", type=int, default=0)
    add_shared_arguments(parser)


def run(args: argparse.Namespace) -> None:
    check_distinct_paths({"the source": args.source}, {"--out": args.out})
    table = TableFile(args.source, build_csv_format(args), expected_names=[args.label])
    (label,) = table.resolve_names([args.label])
    encoder = TableEncoder(args.categorical, args.numeric, args.ignore, decimal=args.decimal, missing=args.missing)
    with write_atomically(args.out) as staged_path:  # entered first, so that an invalid path fails before training
        frame = table.read_frame()
        labels = encoder.notation.normalize_column(frame.pop(label))
        if not args.header:
            _check_header(table, labels)
        classes = find_classes(labels)
        targets = encode_labels(labels, classes)
        is_labeled = targets >= 0
        if not is_labeled.all():
            print_note(f"{(~is_labeled).sum():,} rows have no label and are left out")
        frame = frame[is_labeled]
        targets = targets[is_labeled]
        model = _train_model(args, frame, targets, classes, encoder, label)
        model.save(staged_path)
    print(f"Trained {args.backbone} on {len(frame):,} rows and wrote {args.out}")
    _print_schema(model)
    _print_held_out_scores(model, frame, targets, args.seed)


def _check_header(table: TableFile, labels: pd.Series) -> None:
    """Reject a data row that passed for the header because `--label` names its class."""
    has_positional_names = table.names == [str(index) for index in range(len(table.names))]  # as pandas writes arrays
    has_numeric_name = any(map(NUMBER_PATTERN.fullmatch, table.names))
    if has_numeric_name and not has_positional_names and labels.eq(labels.name).any():
        message = f"the first line of {table.path} looks like a row: {format_names(table.names)}. "
        raise InputError(message, *HEADER_ADVICE)


def _train_model(
    args: argparse.Namespace,
    frame: pd.DataFrame,
    targets: np.ndarray,
    classes: list[ClassName],
    encoder: TableEncoder,
    label: str,
) -> TableModel:
    with tqdm(desc="training", unit=" epochs", leave=False, disable=None) as progress:

        def update_progress(loss: float) -> None:
            progress.set_postfix(loss=loss, refresh=False)
            progress.update()

        return TableModel.fit(
            frame,
            targets,
            classes,
            encoder=encoder,
            label=label,
            backbone=args.backbone,
            device=args.device,
            seed=args.seed,
            epochs=args.epochs,
            on_epoch=update_progress,
        )


def _print_schema(model: TableModel) -> None:
    class_proportions = zip(model.classes, model.source_prior, strict=True)
    print("  classes:", ", ".join(f"{name!r} {proportion:.1%}" for name, proportion in class_proportions))
    numeric_columns = model.encoder.numeric_columns.values()
    numeric_names = {column.name for column in numeric_columns}
    names_by_heading = defaultdict(list)
    for name in model.encoder.names:
        names_by_heading["numbers" if name in numeric_names else "categories"].append(name)
    for name, reason in model.encoder.left_out_.items():
        names_by_heading[f"left out ({reason})"].append(name)
    for heading, names in names_by_heading.items():
        print(f"  {heading}: {format_names(names, _MAX_PRINTED_NAMES)}")
    units = [f"{column.name!r} in {column.parser.unit}" for column in numeric_columns if column.parser.unit]
    if units:
        print("  units:", ", ".join(units))
    for name in map(str, model.classes):
        if name.lower() in MISSING_WORDS:
            print_note(f"{name!r} was read as a class. If it marks a missing label, pass ", Option("missing", name))


def _print_held_out_scores(model: TableModel, frame: pd.DataFrame, targets: np.ndarray, seed: int) -> None:
    row_indices = select_held_out_indices(len(frame), seed).numpy()
    row_description = "held-out rows" if len(row_indices) < len(frame) else "training rows"
    features = torch.from_numpy(model.encoder.transform(frame.iloc[row_indices]))
    probabilities = compute_logits(model.network, features).softmax(1).numpy()
    report = Report(model.classes, len(row_indices), methods=("model", "majority"))
    baseline = np.broadcast_to(model.source_prior, probabilities.shape)
    report.add_predictions(probabilities, baseline, targets[row_indices])
    print(report.format_scores(report.methods, row_description))
    predicted_classes = np.unique(probabilities.argmax(1))
    if len(predicted_classes) == 1:
        print_note(
            f"the model predicts {model.classes[predicted_classes[0]]!r} for all {row_description}. If its log loss is "
            "below the majority class's, its probabilities still rank the rows; otherwise it needs more rows or "
            "better columns"
        )
