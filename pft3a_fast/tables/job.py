"""One pass of a table model over a file, in bounded memory."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from tqdm import tqdm

from pft3a_fast.correction import STEP_ROWS
from pft3a_fast.tables.chunks import EncodedChunk, align_chunks, sample_rows
from pft3a_fast.tables.column_monitor import ColumnMonitor
from pft3a_fast.tables.frames import convert_file_rows
from pft3a_fast.tables.labels import MISSING, UNKNOWN, encode_labels
from pft3a_fast.tables.model import TableModel
from pft3a_fast.tables.predictor import Predictor, find_blank_rows
from pft3a_fast.tables.reading import TableFile
from pft3a_fast.tables.report import Report
from pft3a_fast.tables.writing import PredictionWriter
from pft3a_fast.utils.errors import Message
from pft3a_fast.wrapper import Batch

_MAX_FEEDBACK_ROWS = 8192  # they pass through the model as one batch


class PredictionJob:
    """Predicts `table`, and fills `report`.

    The unadapted model also runs, for comparison, if the table has labels or `always_compare` is set.
    """

    def __init__(
        self,
        model: TableModel,
        predictor: Predictor,
        table: TableFile,
        *,
        keep: Sequence[str] = (),
        adapt: bool = True,
        always_compare: bool = False,
    ) -> None:
        self.report = Report(model.classes, max(predictor.batch_size, STEP_ROWS))
        self.row_count = 0
        self._model = model
        self._predictor = predictor
        self._table = table
        self._adapt = adapt
        self._kept_names = table.resolve_names(keep)
        self._label_names = self._resolve_label(table, required=False)
        self._compare = always_compare or bool(self._label_names)
        self._monitor = ColumnMonitor(model)
        self._blank_row_count = 0
        self._unknown_label_count = 0
        self._first_unknown_label = ""

    def send_feedback(self, table: TableFile) -> tuple[int, int]:
        """Pass the labeled rows of `table`, or a random sample, to the adapter. Return the sent and the total count.

        They go in one call, because the adapter tests each call for fairness and the file may be sorted.
        """
        features, targets, total_row_count = sample_rows(self._read_labeled_rows(table), _MAX_FEEDBACK_ROWS)
        if len(targets):
            self._predictor.feedback(Batch.from_call(torch.from_numpy(features)), labels=torch.from_numpy(targets))
        return len(targets), total_row_count

    def _read_labeled_rows(self, table: TableFile) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for chunk in self._encode_chunks(table, self._resolve_label(table, required=True)):
            targets, unknown_label = self._encode_targets(chunk.passthrough)
            if unknown_label:
                classes = self._model.classes
                raise ValueError(f"{table.path} has the label {unknown_label!r}, but the classes are {classes}")
            is_usable = (targets >= 0) & ~chunk.is_blank
            yield chunk.features[is_usable], targets[is_usable]

    def write_predictions(self, path: Path) -> None:
        chunks = self._encode_chunks(self._table, self._kept_names + self._label_names, self._monitor)
        total = self._table.estimated_row_count
        with (
            PredictionWriter(path, self._model.classes, self._table.select_schema(self._kept_names)) as writer,
            tqdm(total=total, unit=" rows", unit_scale=True, leave=False, disable=None) as progress,
        ):
            for chunk in align_chunks(chunks, self._predictor.batch_size):
                writer.write_rows(self._predict_chunk(chunk), chunk.passthrough.select(self._kept_names))
                self.row_count += len(chunk)
                self._blank_row_count += int(chunk.is_blank.sum())
                progress.update(len(chunk))

    def build_notes(self) -> Iterator[Message]:
        if self._unknown_label_count:
            yield (
                f"{self._unknown_label_count:,} rows are not scored: their label, such as "
                f"{self._first_unknown_label!r}, is none of the model's classes",
            )
        if self._table.padding_row_count:
            yield (f"skipped {self._table.padding_row_count:,} empty rows at the end of {self._table.path}",)
        if self._blank_row_count:
            yield (f"{self._blank_row_count:,} rows have no known value, and got the unadapted prediction",)
        if self._adapt and (advice := self._model.get_refit_advice()):
            yield (advice,)
        yield from self._monitor.build_messages().values()

    def _resolve_label(self, table: TableFile, required: bool) -> list[str]:
        """Return the file's name for the label column, if any. An input column never matches it."""
        input_names = self._model.encoder.names
        table.resolve_names(input_names)
        return table.resolve_names([*input_names, self._model.label], required)[len(input_names) :]

    def _encode_chunks(
        self, table: TableFile, passthrough_names: list[str], monitor: ColumnMonitor | None = None
    ) -> Iterator[EncodedChunk]:
        input_names = table.resolve_names(self._model.encoder.names)
        passthrough_names = list(dict.fromkeys(passthrough_names))
        first_row_number = 1
        for chunk in table.read_chunks(list(dict.fromkeys(input_names + passthrough_names))):
            frame = convert_file_rows(chunk.select(input_names), first_row_number)
            first_row_number += len(frame)
            features, is_known = self._model.encoder.encode(frame)
            if monitor is not None:
                monitor.add_batch(features, is_known)
            yield EncodedChunk(features, find_blank_rows(is_known), chunk.select(passthrough_names))

    def _predict_chunk(self, chunk: EncodedChunk) -> np.ndarray:
        rows = Batch.from_call(torch.from_numpy(chunk.features))
        if self._adapt:
            probabilities = self._predict_adapted(rows, chunk.is_blank)
        else:
            probabilities = self._predictor.predict_unadapted(rows)
        is_finite = np.isfinite(probabilities).all(1)
        if not is_finite.all():
            row_number = self.row_count + 1 + is_finite.argmin()
            raise ValueError(f"the prediction for row {row_number} is not finite. Check that row for an extreme value")
        if self._compare:
            unadapted_probabilities = self._predictor.predict_unadapted(rows) if self._adapt else probabilities
            self.report.add_predictions(probabilities, unadapted_probabilities, self._collect_targets(chunk))
        return probabilities

    def _predict_adapted(self, rows: Batch, is_blank: np.ndarray) -> np.ndarray:
        non_blank_indices = np.flatnonzero(~is_blank)
        predicted_count = 0

        def record_verdict(batch_row_count: int) -> None:
            nonlocal predicted_count
            predicted_count += batch_row_count
            completes_step = predicted_count % STEP_ROWS < batch_row_count  # small batches share a step
            if completes_step or predicted_count == len(non_blank_indices):
                stop = self.row_count + int(non_blank_indices[predicted_count - 1]) + 1
                self.report.add_verdict(stop, self._predictor.adapter.diagnostics())

        return self._predictor.predict_adapted(rows, is_blank, record_verdict)

    def _collect_targets(self, chunk: EncodedChunk) -> np.ndarray:
        """Return the chunk's class indices, and count its unknown labels."""
        if not self._label_names:
            return np.full(len(chunk), MISSING)
        targets, unknown_label = self._encode_targets(chunk.passthrough.select(self._label_names))
        self._unknown_label_count += int((targets == UNKNOWN).sum())
        self._first_unknown_label = self._first_unknown_label or unknown_label
        return targets

    def _encode_targets(self, label_table: pa.Table) -> tuple[np.ndarray, str]:
        """Return the class indices, and the first unknown label or ""."""
        labels = self._model.encoder.notation.normalize_column(convert_file_rows(label_table).iloc[:, 0])
        targets = encode_labels(labels, self._model.classes)
        return targets, next(map(str, labels[targets == UNKNOWN]), "")
