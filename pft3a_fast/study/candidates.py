"""The methods that a study compares, and the source data that each receives."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from pft3a_fast import PFT3A, methods
from pft3a_fast.shifts import serve_stream
from pft3a_fast.sklearn import PFT3AClassifier

UNADAPTED = "unadapted"
ORACLE = "oracle"
DEFAULT = "pft3a"
WITH_ROWS = "pft3a_rows"
WITH_LABELLED_ROWS = "pft3a_labelled_rows"
CALIBRATED = "pft3a_calibrated"
PAPER = "pft3a_paper"


@dataclasses.dataclass(frozen=True)
class Source:
    """A source model, and the data of its domain that a method may use."""

    model: nn.Module  # from rows [n, d] to logits
    prior: list[float]  # of the training labels
    rows: Tensor  # held out from training
    labels: Tensor
    seed: int

    @property
    def is_torch(self) -> bool:
        return not isinstance(self.model, ClassifierModule)


class Candidate(NamedTuple):
    """`build(source)` returns a new adapter: any callable from a batch of rows to logits."""

    name: str
    build: Callable[..., Callable[[Tensor], Tensor]]
    needs: str = "nothing"  # in addition to the model and the stream's rows; for the report
    late_labels: bool = False  # the adapter's feedback(x, labels=y) gets 3% of each batch after predicting it
    torch_only: bool = False  # it needs features or gradients, so it is not run on trees
    rescales_scores: bool = False  # even with no shift, so a threshold is chosen on its scores, not the model's


class ClassifierModule(nn.Module):
    """Returns the log of a classifier's `predict_proba` as logits, for the methods that need only scores."""

    def __init__(self, classifier: Any) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, x: Tensor) -> Tensor:
        return x.new_tensor(self.classifier.predict_proba(x.numpy(force=True))).clamp_min(1e-30).log()


class _EstimatorAdapter(ClassifierModule):
    """A `PFT3AClassifier`, called like `PFT3A`."""

    def feedback(self, x: Tensor, labels: Tensor) -> None:
        self.classifier.feedback(x.numpy(force=True), labels.numpy(force=True))

    def diagnostics(self) -> dict[str, Any]:
        return self.classifier.adapter_.diagnostics()


def _build_default(source: Source, rows: Tensor | None = None, **options: Any) -> nn.Module:
    if source.is_torch:
        return PFT3A(source.model, source_rows=rows, **options)
    source_data: dict[str, Any] = {
        "classes": range(len(source.prior)),
        "source_rows": None if rows is None else rows.numpy(force=True),
    }
    return _EstimatorAdapter(PFT3AClassifier.from_fitted(source.model.classifier, **source_data))


def _build_with_rows(source: Source, **options: Any) -> nn.Module:
    return _build_default(source, source.rows, **options)


def _build_with_labelled_rows(source: Source, **options: Any) -> nn.Module:
    return PFT3A(source.model, source_rows=source.rows, source_labels=source.labels, **options)


def _build_fitted_estimator(source: Source) -> nn.Module:
    model = source.model if source.is_torch else source.model.classifier
    estimator = PFT3AClassifier(model=model, device=source.rows.device)
    return _EstimatorAdapter(estimator.fit(source.rows.numpy(force=True), source.labels.numpy(force=True)))


def _compute_mean_probabilities(source: Source) -> Tensor:
    return serve_stream(source.model, source.rows, 1024).log_probabilities.exp().mean(0)


def _define_source_free(name: str, method: Callable[..., nn.Module], **fixed_options: Any) -> Candidate:
    return Candidate(name, lambda source, **options: method(source.model, **fixed_options, **options), torch_only=True)


_CANDIDATES = [
    Candidate(UNADAPTED, lambda source: source.model),
    Candidate(ORACLE, lambda source: source.model, "the truth"),  # gets the clean rows and the true prior
    Candidate(DEFAULT, _build_default),
    Candidate(WITH_ROWS, _build_with_rows, "source rows"),
    Candidate(WITH_LABELLED_ROWS, _build_with_labelled_rows, "labelled source rows", torch_only=True),
    Candidate(
        CALIBRATED,
        functools.partial(_build_with_labelled_rows, output="calibrated"),
        "labelled source rows",
        torch_only=True,
        rescales_scores=True,
    ),
    Candidate("pft3a_labels", _build_default, "late labels", late_labels=True),
    Candidate("pft3a_rows_labels", _build_with_rows, "source rows, late labels", late_labels=True),
    Candidate("pft3a_fit", _build_fitted_estimator, "labelled source rows"),
    Candidate(
        "pft3a_prior", lambda source: PFT3A(source.model, source_prior=source.prior), "source prior", torch_only=True
    ),
    _define_source_free(PAPER, PFT3A.paper),
    _define_source_free("tent", methods.TENT),
    _define_source_free("eta", methods.EATA),
    _define_source_free("sar", methods.SAR),
    Candidate("cotta", lambda source: methods.CoTTA(source.model, seed=source.seed), torch_only=True),
    _define_source_free("lame", methods.LAME),
    _define_source_free("lame_unscaled", methods.LAME, pull=None),
    _define_source_free("ods", methods.ODS),
    _define_source_free("ods_unscaled", methods.ODS, pull=None),
    _define_source_free("ftat_no_prior", methods.FTAT),
    Candidate("ftat", lambda source: methods.FTAT(source.model, source.prior), "source prior", torch_only=True),
    Candidate("divide_by_prior", lambda source: methods.DivideByPrior(source.model, source.prior), "source prior"),
    Candidate("eata", lambda source: methods.EATA(source.model, source.rows), "source rows", torch_only=True),
    Candidate("em", lambda source: methods.EM(source.model, _compute_mean_probabilities(source)), "source rows"),
    Candidate(
        "bbse", lambda source: methods.BBSE(source.model, source.rows, source.labels, soft=True), "labelled source rows"
    ),
    Candidate(
        "adaptable",
        lambda source: methods.AdapTable(source.model, source.rows, source.labels, seed=source.seed),
        "labelled source rows",
    ),
]
METHODS = {candidate.name: candidate for candidate in _CANDIDATES}
