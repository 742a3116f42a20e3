"""Benchmarks of the adapter, through `PFT3A(model)(x)`."""

import copy
import dataclasses
import enum
import functools
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pft3a_fast import PFT3A, reference
from pft3a_fast.adapter import Options
from pft3a_fast.backbones.models import build_mlp
from pft3a_fast.bench.baselines import TorchBaseline
from pft3a_fast.bench.cases import Case, ResultMismatchError, Role, Variant, check_results
from pft3a_fast.bench.inputs import BATCH_SIZE, STREAM_ROW_COUNT, load_adult_rows, train_model
from pft3a_fast.bench.timing import Workload, capture_graph
from pft3a_fast.utils.torch_private import get_private

type Predictor = Callable[[Tensor], Tensor]
type PredictorFactory = Callable[[nn.Module], Predictor]

_CHECKED_CALL_COUNT = 3  # so that later predictions depend on the updates
_WARMUP_CALL_COUNT = 9  # after which the running moments are those of the timed calls
_SOURCE_ROW_COUNT = 4096


class AdapterJob(enum.StrEnum):
    UNSHIFTED = "at rest"
    SHIFTED = "under a shift"
    SINGLE_ROW = "one row"
    PAPER = "paper's rule"


def _build_unadapted(model: nn.Module) -> Predictor:
    """Freeze the weights, since entering `no_grad` would cost a tenth of a one-row call."""
    return model.requires_grad_(False)


def _build_entropy_step(model: nn.Module) -> Predictor:
    """Return the minimal gradient-based adaptation: forward, backward and plain SGD."""
    weights: list[Tensor] = list(model.parameters())
    compute_entropy = TorchBaseline(static_shapes=True).entropy
    add_in_place = get_private("torch._foreach_add_")

    def run_step(x: Tensor) -> Tensor:
        logits = model(x)
        gradients = torch.autograd.grad(compute_entropy(logits).mean(), weights)
        with torch.no_grad():
            add_in_place(weights, gradients, alpha=-1e-4)
        return logits.detach()

    return run_step


def _build_paper_reference(model: nn.Module) -> Predictor:
    return reference.PFT3A(model, Options(shift_test=False, max_accuracy_cost=None))


def _build_replayed(build_predictor: PredictorFactory, example: Tensor, model: nn.Module) -> Predictor:
    """Capture the predictor in a CUDA graph. Each call copies its input and its output, as the adapter must."""
    initial_state = {name: value.to("cpu", copy=True) for name, value in model.state_dict().items()}
    static_input = example.clone()
    replay_graph = capture_graph(partial(build_predictor(model), static_input))
    model.load_state_dict(initial_state)

    def predict_batch(x: Tensor) -> Tensor:
        static_input.copy_(x)
        return replay_graph().clone()

    return predict_batch


@dataclasses.dataclass(frozen=True)
class RandomMlp:
    """An untrained MLP with two hidden layers of 256 units, on Gaussian rows."""

    column_count: int
    class_count: int

    def __str__(self) -> str:
        return f"mlp {self.column_count} columns K={self.class_count}"


class _ModelData(NamedTuple):
    model: nn.Module
    source_rows: Tensor
    unshifted_rows: Tensor
    shifted_rows: Tensor


@functools.lru_cache(maxsize=1)
def _load_model_data(backbone: str | RandomMlp) -> _ModelData:
    if isinstance(backbone, str):
        adult = load_adult_rows()
        source_rows = adult.unshifted[STREAM_ROW_COUNT:][:_SOURCE_ROW_COUNT]
        return _ModelData(train_model(backbone), source_rows, adult.unshifted[:STREAM_ROW_COUNT], adult.shifted)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = build_mlp(backbone.column_count, backbone.class_count).eval()
        source_rows, other_rows = torch.randn(2, _SOURCE_ROW_COUNT, backbone.column_count)
    # The source rows double as the unshifted ones: another sample, served repeatedly, would be detected as a shift.
    return _ModelData(model, source_rows, source_rows, 1.1 * other_rows + 0.3)


@dataclasses.dataclass(frozen=True)
class AdapterBenchmark:
    job: AdapterJob
    backbone: str | RandomMlp
    device: torch.device

    @property
    def is_shifted(self) -> bool:
        return self.job in (AdapterJob.SHIFTED, AdapterJob.PAPER)

    def build_adapter(self, model: nn.Module) -> PFT3A:
        if self.job is AdapterJob.PAPER:
            return PFT3A.paper(model)
        return PFT3A(model, source_rows=_load_model_data(self.backbone).source_rows.to(next(model.parameters())))

    def build_adapter_workload(self) -> Workload:
        """Verify the default against its float64 CPU kernels under a shift, and against the model without one."""
        model, batches = _prepare_inputs(self)
        adapter = self.build_adapter(model)
        adapter.warmup(batches[0])
        references: dict[AdapterJob, PredictorFactory] = {
            AdapterJob.PAPER: _build_paper_reference,
            AdapterJob.SHIFTED: self.build_adapter,
        }
        workload = self._verify_predictor(adapter, references.get(self.job, _build_unadapted))
        for _ in range(_WARMUP_CALL_COUNT):
            workload()
        diagnostics = adapter.diagnostics()
        if self.device.type == "cuda" and diagnostics["eager_reason"]:
            raise ResultMismatchError(f"the adapter runs without CUDA graphs, because {diagnostics['eager_reason']}")
        expected_updates = diagnostics["steps"] if self.is_shifted else 0
        if diagnostics["updates"] != expected_updates:
            raise ResultMismatchError(f"expected {expected_updates} weight updates, got {diagnostics['updates']}")
        return workload

    def build_baseline_workload(self, build_predictor: PredictorFactory, replayed: bool = False) -> Workload:
        """Give the baseline a copy of the model, which counts towards its GPU memory as the adapter's does."""
        model, batches = _prepare_inputs(self)
        model = copy.deepcopy(model)
        predictor = _build_replayed(build_predictor, batches[0], model) if replayed else build_predictor(model)
        return self._verify_predictor(predictor, build_predictor)

    def generate_variants(self) -> Iterator[Variant]:
        yield Variant("pft3a_fast", Role.LIBRARY, self.build_adapter_workload)
        if self.job is AdapterJob.PAPER:
            build_reference = partial(self.build_baseline_workload, _build_paper_reference)
            yield Variant("reference", Role.EXACT_BASELINE, build_reference)
        lower_bounds = {"unadapted model": _build_unadapted}
        if self.is_shifted:
            lower_bounds["entropy-only step"] = _build_entropy_step
        for name, build_predictor in lower_bounds.items():
            build_workload = partial(self.build_baseline_workload, build_predictor)
            yield Variant(name, Role.LOWER_BOUND, build_workload)
            if self.device.type == "cuda":
                yield Variant(f"{name}, replayed", Role.LOWER_BOUND, partial(build_workload, replayed=True))

    def _verify_predictor(self, predictor: Predictor, build_reference: PredictorFactory) -> Workload:
        model, batches = _prepare_inputs(self)
        reference_predictor = build_reference(copy.deepcopy(model).cpu().double())
        stream = itertools.cycle(batches)
        first_batches = [next(stream) for _ in range(_CHECKED_CALL_COUNT)]
        actual = [predictor(batch) for batch in first_batches]
        expected = [reference_predictor(batch.cpu().double()) for batch in first_batches]
        check_results(actual, expected)
        return lambda: predictor(next(stream))


@functools.lru_cache(maxsize=1)
def _prepare_inputs(benchmark: AdapterBenchmark) -> tuple[nn.Module, list[Tensor]]:
    """Return the model and the batches, on the benchmark's device."""
    data = _load_model_data(benchmark.backbone)
    rows = data.shifted_rows if benchmark.is_shifted else data.unshifted_rows
    batch_size = 1 if benchmark.job is AdapterJob.SINGLE_ROW else BATCH_SIZE
    return copy.deepcopy(data.model).to(benchmark.device), list(rows.to(benchmark.device).split(batch_size))


def generate_adapter_cases(device: torch.device) -> Iterator[Case]:
    random_mlps = [RandomMlp(38, 100), RandomMlp(38, 1000), RandomMlp(5000, 1)]
    benchmarks = [
        *(AdapterBenchmark(job, name, device) for name in ("mlp", "ft_transformer") for job in AdapterJob),
        *(
            AdapterBenchmark(job, mlp, device)
            for mlp in random_mlps
            for job in (AdapterJob.UNSHIFTED, AdapterJob.SHIFTED)
        ),
    ]
    for benchmark in benchmarks:
        is_trained = isinstance(benchmark.backbone, str)
        input_name = f"real {benchmark.backbone}" if is_trained else str(benchmark.backbone)
        variants = list(benchmark.generate_variants())
        prepare_inputs = partial(_prepare_inputs, benchmark)
        yield Case(f"adapter, {benchmark.job}", input_name, prepare_inputs, variants, is_quick=is_trained)
