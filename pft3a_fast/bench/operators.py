"""Benchmarks of the six operators."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pft3a_fast import ops, reference
from pft3a_fast.bench.baselines import TorchBaseline, solve_by_repeated_squaring, solve_by_subspace_iteration
from pft3a_fast.bench.cases import Case, ResultMismatchError, Role, Variant, check_results
from pft3a_fast.bench.inputs import MODEL_OPTIONS, FileInput, ModelInput, OperatorInput, SyntheticInput
from pft3a_fast.bench.timing import Workload, capture_graph
from pft3a_fast.ops import stages

_ITERATION_COUNTS = (1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 14, 16, 20, 24, 32)


def _build_arguments(operator: str, operator_input: OperatorInput) -> tuple[Any, ...]:
    """Return the arguments that `operator` receives inside the objective."""
    logits, features = operator_input.load_tensors()
    if operator == "objective":
        return logits, features
    result = reference.objective(logits, features)
    mask = result.groups == reference.SOURCE
    return {
        "entropy": (logits,),
        "percentile_threshold": (result.entropy, 0.7),
        "masked_moments": (features, mask),
        "top_eigh": (reference.masked_moments(features, mask)[1], 5),
        "projected_kl": (features, mask, result.basis, 1e-3 * result.eigenvalues[0]),
    }[operator]


def _convert_argument(argument: Any, device: torch.device, dtype: torch.dtype) -> Any:
    if not isinstance(argument, Tensor):
        return argument
    return argument.to(device, dtype if argument.is_floating_point() else None)


@dataclasses.dataclass(frozen=True)
class OperatorBenchmark:
    operator: str
    input: OperatorInput
    has_backward: bool
    device: torch.device

    def bind_arguments(self, function: Callable[..., Any], arguments: Sequence[Any]) -> Workload:
        """Return a workload that gives the outputs, then the gradients of the differentiable arguments."""
        is_objective = self.operator == "objective"
        leaf_count = 2 if is_objective else 1
        leaves = [tensor.detach().requires_grad_(self.has_backward) for tensor in arguments[:leaf_count]]

        def run_operator() -> Sequence[Tensor]:
            result = function(*leaves, *arguments[leaf_count:])
            outputs = (result,) if isinstance(result, Tensor) else result[: 1 if is_objective else None]
            if not self.has_backward:
                return outputs
            differentiable = [output for output in outputs if output.requires_grad]
            upstream: list[Any] = [output.detach() if output.ndim else None for output in differentiable]
            if self.operator == "top_eigh":  # a unit vector as its own upstream gradient would give zero
                upstream[1] = upstream[1] * upstream[1].abs()
            return *outputs, *torch.autograd.grad(differentiable, leaves, upstream)

        return run_operator

    def canonicalize_results(self, results: Sequence[Tensor]) -> Sequence[Tensor]:
        """Remove what is not unique: the signs of eigenvectors, and how a gradient is divided among ties."""
        if self.operator == "top_eigh":
            return results[0], results[1].abs(), *[gradient + gradient.T for gradient in results[2:]]
        if self.operator == "percentile_threshold":
            return *results[:2], *[gradient.sum() for gradient in results[2:]]
        return results

    def verify_workload(self, workload: Workload) -> Workload:
        check_results(self.canonicalize_results(workload()), _prepare_inputs(self).expected_results)
        return workload

    def build_workload(self, implementation: Any, compiled: bool = False, replayed: bool = False) -> Workload:
        function = getattr(implementation, self.operator)
        if compiled:
            function = torch.compile(function, dynamic=False)
        workload = self.bind_arguments(function, _prepare_inputs(self).arguments)
        return self.verify_workload(capture_graph(workload) if replayed else workload)

    def build_fitted_workload(self, solver: Callable[..., Any], static_shapes: bool, **options: bool) -> Workload:
        """Build the baseline with the fewest iterations of `solver` that pass the check."""
        for iteration_count in _ITERATION_COUNTS:
            baseline = TorchBaseline(static_shapes, partial(solver, iteration_count=iteration_count))
            try:
                self.build_workload(baseline)
            except ResultMismatchError:
                continue
            return self.build_workload(baseline, **options)
        raise ResultMismatchError(f"the solver has not converged after {_ITERATION_COUNTS[-1]} iterations")

    def build_compiled_workload(self) -> Workload:
        try:
            return self.build_workload(TorchBaseline(static_shapes=True), compiled=True)
        except (torch.linalg.LinAlgError, ResultMismatchError):
            # eigh needs the constant columns dropped, which causes a graph break.
            return self.build_workload(TorchBaseline(static_shapes=False), compiled=True)

    def build_staged_workload(self) -> Workload:
        logits, features = _prepare_inputs(self).arguments

        def run_stages() -> Sequence[Tensor]:
            split = stages.split(logits, features, 0.7)
            terms, *gradients = stages.objective_gradients(logits, features, split, 5, 1.0, 0.1)
            return terms[0], *gradients

        return self.verify_workload(run_stages)

    def generate_variants(self) -> Iterator[Variant]:
        is_cuda = self.device.type == "cuda"
        has_eigensolver = self.operator == "objective" or (self.operator == "top_eigh" and not self.has_backward)
        build_dynamic = partial(self.build_workload, TorchBaseline(static_shapes=False))
        build_static = partial(self.build_workload, TorchBaseline(static_shapes=True))
        build_iterative = partial(self.build_fitted_workload, solve_by_subspace_iteration, static_shapes=False)
        build_replayed = partial(
            self.build_fitted_workload, solve_by_repeated_squaring, static_shapes=True, replayed=True
        )

        yield Variant("pft3a_fast", Role.LIBRARY, partial(self.build_workload, ops))
        if is_cuda:
            yield Variant("pft3a_fast, replayed", Role.LIBRARY, partial(self.build_workload, ops, replayed=True))
        if self.operator == "objective" and self.has_backward:
            yield Variant("pft3a_fast, no autograd", Role.LIBRARY, self.build_staged_workload)
        yield Variant("reference", Role.EXACT_BASELINE, partial(self.build_workload, reference))
        yield Variant("PyTorch", Role.EXACT_BASELINE, build_dynamic)
        if is_cuda:
            yield Variant("PyTorch, static shapes", Role.EXACT_BASELINE, build_static)
        if has_eigensolver:
            yield Variant("PyTorch, iterative", Role.FITTED_BASELINE, build_iterative)
        if is_cuda and has_eigensolver:
            yield Variant("PyTorch, iterative, replayed", Role.FITTED_BASELINE, build_replayed)
        elif is_cuda and self.operator != "top_eigh":
            yield Variant("PyTorch, replayed", Role.EXACT_BASELINE, partial(build_static, replayed=True))
        yield Variant("torch.compile", Role.EXACT_BASELINE, self.build_compiled_workload, uses_compiler=True)
        if is_cuda and self.operator == "objective":
            build_fused = partial(build_replayed, compiled=True)
            yield Variant("torch.compile, iterative, replayed", Role.FITTED_BASELINE, build_fused, uses_compiler=True)


class _PreparedInputs(NamedTuple):
    arguments: list[Any]  # float32, on the benchmark's device
    expected_results: list[Tensor]  # from the reference, in float64 on the CPU


@functools.lru_cache(maxsize=1)
def _prepare_inputs(benchmark: OperatorBenchmark) -> _PreparedInputs:
    arguments = _build_arguments(benchmark.operator, benchmark.input)
    reference_arguments = [_convert_argument(value, torch.device("cpu"), torch.float64) for value in arguments]
    run_reference = benchmark.bind_arguments(getattr(reference, benchmark.operator), reference_arguments)
    expected_results = [tensor.detach() for tensor in benchmark.canonicalize_results(run_reference())]
    torch.compiler.reset()  # after eight shapes, torch.compile would silently run eagerly
    device_arguments = [_convert_argument(value, benchmark.device, torch.float32) for value in arguments]
    return _PreparedInputs(device_arguments, expected_results)


_MLP = ModelInput("mlp")
_SMALL = SyntheticInput(64, 8)
_LARGE = SyntheticInput(8192, 512)
_TALL = SyntheticInput(65_536, 8)
_FLAT = SyntheticInput(1024, 256, decay=0)
_WIDE_FLAT = SyntheticInput(1024, 1024, decay=0)
_MANY_CLASSES = [SyntheticInput(1024, 64, class_count=class_count) for class_count in (10, 1000)]
_OBJECTIVE_GRID = [
    *(SyntheticInput(rows, features) for rows in (64, 1024, 8192) for features in (8, 64, 512)),
    _TALL,
    SyntheticInput(65_536, 256),
    SyntheticInput(1024, 256, decay=0.5),
    _WIDE_FLAT,
    *(SyntheticInput(1024, features) for features in (1024, 1025, 2048, 8192)),
    SyntheticInput(256, 8192),
    SyntheticInput(2048, 1280),
    *_MANY_CLASSES,
]

# For each operator: the inputs of the quick run, and those that --full adds.
_INPUTS: dict[str, tuple[Sequence[OperatorInput], Sequence[OperatorInput]]] = {
    "objective": ([*map(ModelInput, MODEL_OPTIONS), _FLAT, _SMALL], _OBJECTIVE_GRID),
    "entropy": ([_MLP], [_TALL, *_MANY_CLASSES]),
    "percentile_threshold": ([_MLP], [_TALL]),
    "masked_moments": ([_MLP], [_SMALL, _LARGE]),
    "top_eigh": ([_MLP], [_SMALL, _FLAT, _WIDE_FLAT]),
    "projected_kl": ([_MLP], [_SMALL, _LARGE]),
}


def generate_operator_cases(device: torch.device, file_inputs: Sequence[FileInput]) -> Iterator[Case]:
    for operator, (quick_inputs, full_inputs) in _INPUTS.items():
        for has_backward in (True, False):
            job = f"{operator}, forward" + (" + backward" if has_backward else "")
            is_forward_objective = operator == "objective" and not has_backward
            built_in_inputs = [_MLP] if is_forward_objective else dict.fromkeys([*quick_inputs, *full_inputs])
            for operator_input in [*built_in_inputs, *file_inputs]:
                benchmark = OperatorBenchmark(operator, operator_input, has_backward, device)
                variants = list(benchmark.generate_variants())
                is_quick = operator_input in [*quick_inputs, *file_inputs]
                yield Case(job, str(operator_input), partial(_prepare_inputs, benchmark), variants, is_quick)
