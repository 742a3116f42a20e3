"""The adapter of a classifier that is only a function from a table to probabilities."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pft3a_fast.compat import estimator_states
from pft3a_fast.correction import CorrectionConfig
from pft3a_fast.estimator.classifier_source import ClassifierSource, clip_probabilities, convert_to_logits
from pft3a_fast.estimator.code_detection import PredictProba
from pft3a_fast.estimator.column_diagnostics import IndicatorRates, group_by_input_column
from pft3a_fast.estimator.frame_layout import FrameLayout
from pft3a_fast.estimator.inputs import take_rows
from pft3a_fast.estimator.layout_fitting import ColumnOptions, fit_stream_layout
from pft3a_fast.estimator.prediction import Prediction
from pft3a_fast.estimator.table_access import edit_cells
from pft3a_fast.online import CallMode, OnlineCorrector, ScoredBatch, flatten_diagnostics, select_call_mode
from pft3a_fast.utils.files import PathLike, read_tensors, write_tensors
from pft3a_fast.utils.freezing import Freezable
from pft3a_fast.utils.modes import create_fork_safe_lock, run_locked
from pft3a_fast.utils.tensors import decode_json, encode_json

_FILE_KIND = "PFT3A correction state"
_STATE_VERSION = 2
_OPTION_NAMES = ("source_prior", "max_accuracy_cost", "calibrate", "shift_test", "realign", "output", "zeta")
_NO_SOURCE_WARNING = (
    "the inputs do not look standardized, so PFT3A cannot test for a shift and corrects nothing. Pass at least 32 "
    "rows from the training distribution to PFT3AClassifier(model=...).fit(X, y), or to from_fitted's source_rows="
)


class ProbabilityAdapter(Freezable):
    """It has the correction, repair, verdict, feedback and state methods of `PFT3A`, and no weights to adapt."""

    def __init__(
        self,
        predict_proba: PredictProba,
        class_count: int,
        batch_size: int,
        source: ClassifierSource | None,
        column_options: ColumnOptions,
        **options: Any,
    ) -> None:
        """Without a `source`, the first call and `column_options` determine the layout."""
        if unknown := [name for name in options if name not in _OPTION_NAMES]:
            raise ValueError(
                f"adapter_options must be among {(*_OPTION_NAMES, 'scores')} for a model that is not a torch module, "
                f"got {unknown[0]!r}"
            )
        self._predict_proba = predict_proba
        self._class_count = class_count
        self._batch_size = batch_size
        self._source = source
        self._column_options = column_options
        self._online = OnlineCorrector(CorrectionConfig.resolve(**options), source.profile if source else None)
        self._lock = create_fork_safe_lock()
        self._is_warning_due = source is None  # once, after the first step
        self._layout = source.layout if source else None
        self._indicator_rates = IndicatorRates.create(self._layout)
        if self._layout is not None:
            self._online.configure(class_count, self._layout.feature_names, torch.device("cpu"))

    @property
    def revision(self) -> int:
        """A number that changes whenever the state may have."""
        return self._online.revision

    @property
    def is_calibrated(self) -> bool:
        return self._online.config.output == "calibrated"

    def _run_transaction[Result](self, function: Callable[..., Result], X: Any, *args: Any) -> Result:
        """Return `function(layout, X, *args)`. If it raises, as the model may, restore the state."""
        online = self._online
        layout = self._layout
        if layout is None:
            layout = fit_stream_layout(X, self._column_options)
            online.configure(self._class_count, layout.feature_names, torch.device("cpu"))
        if self.is_frozen:
            return function(layout, X, *args)
        savepoints = online.row_buffer.create_savepoint(), online.create_savepoint()
        indicator_rates = self._indicator_rates
        try:
            result = function(layout, X, *args)
            self._layout = layout
            online.advance_revision()
        except BaseException:
            online.roll_back(*savepoints)
            self._indicator_rates = indicator_rates
            raise
        return result

    def predict_proba(self, X: Any) -> np.ndarray:
        scores = self.predict_scores(X).scores
        return scores / scores.sum(1, keepdims=True)

    def predict_scores(self, X: Any) -> Prediction:
        return run_locked(self._lock, self._run_transaction, self._predict_batches, X)

    def _predict_batches(self, layout: FrameLayout, X: Any) -> Prediction:
        """Each call of the model has a fixed cost, so it scores all of `X` at once, as the current plan repairs it.

        It scores a batch again only if a step has changed the batch's repair since.
        """
        features = layout.read_features(X)
        scores = np.empty((len(features), self._class_count))
        probabilities = np.empty_like(scores)
        repaired = features
        for start in range(0, len(features), self._batch_size):
            rows = slice(start, start + self._batch_size)
            columns = torch.from_numpy(features[rows])
            mode = select_call_mode(len(columns), self.is_frozen)
            repaired_columns = self._online.repair_columns(columns, mode)
            if start == 0:  # a first step has only now made its plan
                repaired = self._repair_features(features)
                probabilities[:] = self._predict_repaired(layout, X, features, repaired)
            elif not np.array_equal(repaired[rows], repaired_columns.numpy(), equal_nan=True):
                repaired = features.copy() if repaired is features else repaired
                repaired[rows] = repaired_columns.numpy()
                probabilities[rows] = self._predict_repaired(layout, take_rows(X, rows), features[rows], repaired[rows])
            batch = ScoredBatch(columns, repaired_columns, convert_to_logits(probabilities[rows]))
            scores[rows] = self._correct_batch(batch, probabilities[rows], mode)
        return Prediction(scores, probabilities, layout.find_edits(features, repaired))

    def _repair_features(self, features: np.ndarray) -> np.ndarray:
        """Apply the current plan. Return `features` itself if no cell changes."""
        columns = torch.from_numpy(features)
        repaired = self._online.repair_columns(columns, CallMode.FROZEN)
        return features if repaired is columns else repaired.numpy()

    def _predict_repaired(self, layout: FrameLayout, X: Any, features: np.ndarray, repaired: np.ndarray) -> np.ndarray:
        return self._predict_proba(edit_cells(X, layout.find_edits(features, repaired)))

    def _correct_batch(self, batch: ScoredBatch, probabilities: np.ndarray, mode: CallMode) -> np.ndarray:
        """Return the corrected scores, and learn from `batch`."""
        online = self._online
        if mode is CallMode.STEP:
            online.begin_step()
        online.correct_logits(batch, mode)  # counts the rows; its float32 result would round the model's probabilities
        scale, offsets = online.stages.corrector.get_output_transform()
        step_batch = online.buffer_scored_batch(batch) if mode is CallMode.SMALL else batch
        if step_batch is not None and mode is not CallMode.FROZEN:
            self._finish_step(step_batch)
        if self.is_calibrated:
            probabilities = clip_probabilities(probabilities) ** scale
        return probabilities * np.exp(offsets.numpy())

    def _finish_step(self, batch: ScoredBatch) -> None:
        assert batch.columns is not None
        self._online.update(batch)
        self._online.log_verdict()
        self._indicator_rates = self._indicator_rates.add_batch(batch.columns.numpy())
        if self._is_warning_due:
            self._is_warning_due = False
            if self._online.get_advice():
                warnings.warn(_NO_SOURCE_WARNING, stacklevel=11)

    def remove_calibration(self, scores: np.ndarray) -> np.ndarray:
        """Return calibrated `scores` on the model's own scale, with their correction."""
        assert self._source is not None
        tensors = self._source.profile.statistics.tensors
        logits = (np.log(scores) - tensors["calibration_bias"].numpy()) / tensors["calibration_scale"].item()
        return np.exp(logits - logits.max(1, keepdims=True))

    def feedback(self, X: Any, *, labels: Any) -> None:
        """Learn from rows whose class indices have become known."""
        self.check_not_frozen("feedback")
        run_locked(self._lock, self._run_transaction, self._add_feedback, X, labels)

    def _add_feedback(self, layout: FrameLayout, X: Any, labels: Any) -> None:
        features = layout.read_features(X)

        def compute_logits(columns: Tensor) -> Tensor:
            return convert_to_logits(self._predict_repaired(layout, X, features, columns.numpy()))

        self._online.add_feedback(torch.from_numpy(features), torch.as_tensor(labels), compute_logits)

    def diagnostics(self) -> dict[str, Any]:
        """Return the entries of `PFT3A.diagnostics` that concern the correction and the repair."""
        return run_locked(self._lock, self._build_diagnostics)

    def _build_diagnostics(self) -> dict[str, Any]:
        diagnostics = self._online.get_diagnostics()
        if self._layout is None:
            return diagnostics | {"columns": {}}
        return group_by_input_column(diagnostics, self._layout, self._indicator_rates)

    def get_metrics(self) -> dict[str, float]:
        """Return the diagnostics as a flat mapping of numbers."""
        return flatten_diagnostics(self.diagnostics(), self._class_count)

    def reset(self) -> None:
        run_locked(self._lock, self._reset_state)

    def _reset_state(self) -> None:
        self._online.reset()
        self._indicator_rates = IndicatorRates.create(self._layout)

    def state_dict(self) -> dict[str, Tensor]:
        return run_locked(self._lock, self._build_state)

    def _build_state(self) -> dict[str, Tensor]:
        return self._online.state_dict(self._layout is not None) | {"notes": encode_json(self._build_metadata())}

    def _build_metadata(self) -> dict[str, Any]:
        """A source's layout is omitted, since it lists every level of the source's categories."""
        source = self._source
        return {
            "version": _STATE_VERSION,
            "options": dataclasses.asdict(self._online.config),
            "feature_names": self._layout and self._layout.feature_names,
            "layout": self._layout.to_dict() if self._layout and not source else None,
            "row_fingerprint": source and source.row_fingerprint,
            "mean_square_probabilities": source.mean_square_probabilities if source else [],
            "indicator_rates": [self._indicator_rates.row_count, self._indicator_rates.means.tolist()],
        }

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Load the whole state or raise."""
        if "notes" not in state:
            raise ValueError(f"state must come from this adapter's state_dict(), got the keys {list(state)[:3]}")
        run_locked(self._lock, self._load_state, state)

    def _load_state(self, state: Mapping[str, Tensor]) -> None:
        expected = decode_json(encode_json(self._build_metadata()))
        metadata = decode_json(state["notes"])
        if "layout" not in metadata:
            raise ValueError("state must come from the adapter of a predict_proba model, got that of a torch model")
        entries, metadata, initialize_stages, _ = estimator_states.upgrade_classifier_state(state, metadata, expected)
        _check_metadata(metadata, expected)
        layout = self._layout if self._source else metadata["layout"] and FrameLayout.from_dict(metadata["layout"])
        if layout is None:
            self._online.load_state_dict(entries, 0, [])
        else:
            self._online.load_state_dict(entries, self._class_count, layout.feature_names, initialize_stages)
        self._layout = layout
        rates = metadata["indicator_rates"]
        self._indicator_rates = IndicatorRates(rates[0], np.array(rates[1])) if rates else IndicatorRates.create(layout)

    def save(self, path: PathLike) -> None:
        """Write the state atomically. It includes the features of up to 255 buffered rows."""
        write_tensors(path, self.state_dict(), _FILE_KIND, _STATE_VERSION)

    def load(self, path: PathLike) -> None:
        self.load_state_dict(read_tensors(path, _FILE_KIND, _STATE_VERSION)[0])


def _check_metadata(actual: Mapping[str, Any], expected: Mapping[str, Any]) -> None:
    """Raise if a state with the metadata `actual` belongs to a different adapter."""
    if actual["version"] != expected["version"]:
        raise ValueError(f"the state must have the version {expected['version']}, got {actual['version']}")
    squares = actual["mean_square_probabilities"], expected["mean_square_probabilities"]
    if actual["row_fingerprint"] != expected["row_fingerprint"] or not np.allclose(*squares, rtol=1e-5):
        raise ValueError("the state was saved with a different model, different source rows or different column types")
    if actual["options"] != expected["options"]:
        raise ValueError(f"the state must have the options {expected['options']}, got {actual['options']}")
    names = actual["feature_names"], expected["feature_names"]
    if None not in names and names[0] != names[1]:
        raise ValueError(f"the state must have the features {names[1]}, got {names[0]}")
