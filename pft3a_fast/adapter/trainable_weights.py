"""The weights that adapt, their source values, and their update."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pft3a_fast.adapter.options import Options
from pft3a_fast.backend import native
from pft3a_fast.utils.tensors import add_prefix, clone_tensors, copy_tensors, flatten_optimizer_state, select_section

type OptimizerFactory = Callable[[list[nn.Parameter]], torch.optim.Optimizer]

_MAX_GRADIENT_NORM = 1.0


class WeightsSavepoint(NamedTuple):
    tensors: list[Tensor]  # the values, then the counters
    optimizer_state: dict[str, Any] | None


class TrainableWeights(nn.Module):
    """Holds the source values as buffers, and refers to the parameters, which stay the model's."""

    def __init__(self, model: nn.Module, names: list[str], options: Options, factory: OptimizerFactory | None) -> None:
        super().__init__()
        if factory is not None and not callable(factory):
            raise ValueError(
                "optimizer must be a function of the parameters, such as `lambda p: torch.optim.Adam(p, lr=1e-4)`, "
                f"got {type(factory).__name__}"
            )
        self._options = options
        self.optimizer_factory = factory
        # Not a buffer, which `.half()` would round.
        self.counters = torch.zeros(len(native.UPDATE_COUNTERS), dtype=torch.float64, device="cpu")
        self.select_parameters(model, names if options.lr > 0 else [])

    def select_parameters(self, model: nn.Module, names: list[str]) -> None:
        """Adapt the parameters `names` from now on, with their current values as the source values."""
        parameters = dict(model.named_parameters())
        self.names = names
        self.values: list[Any] = [parameters[name] for name in names]
        self._buffers = {}
        for value in parameters.values():
            value.requires_grad = False
        for index, value in enumerate(self.values):
            value.data = value.data.contiguous()
            self.register_buffer(str(index), value.detach().clone())
        self.optimizer = self._create_optimizer()
        self.check_precision()

    @property
    def source_values(self) -> list[Any]:
        return list(self._buffers.values())

    def get_counters(self) -> dict[str, Tensor]:
        counters = dict(zip(native.UPDATE_COUNTERS, self.counters, strict=True))
        del counters["squared_norm"]  # the kernel's scratch
        return counters

    def move_counters(self, device: torch.device) -> None:
        self.counters = self.counters.to(device)

    def move_optimizer_state(self) -> None:
        if self.optimizer is not None:
            _load_optimizer_state(self.optimizer, self.optimizer.state_dict())

    def check_precision(self) -> None:
        if self.optimizer is not None and any(value.dtype == torch.float16 for value in self.values):
            raise ValueError(
                "optimizer needs parameters in float32 or bfloat16, got float16, in which Adam's moments underflow and "
                "give NaN weights. Keep the model in float32 and serve under autocast"
            )

    def enable_gradients(self) -> None:
        for value in self.values:
            value.requires_grad = True

    def reset(self) -> None:
        copy_tensors(self.values, self.source_values)
        self.counters.zero_()
        self.optimizer = self._create_optimizer()

    @contextlib.contextmanager
    def use_source_values(self) -> Iterator[None]:
        """Inside, the model has its source weights."""
        adapted_values = [value.data for value in self.values]
        try:
            self._replace_storages(self.source_values)
            yield
        finally:
            self._replace_storages(adapted_values)

    def _replace_storages(self, tensors: list[Tensor]) -> None:
        for value, tensor in zip(self.values, tensors, strict=True):
            value.data = tensor

    def apply_gradients(self, gradients: list[Tensor], loss_terms: Tensor | None, gate: Tensor) -> None:
        """Clip, step and pull towards the source values, if `gate` is positive and `gradients` are finite."""
        lr = self._options.lr
        if self.optimizer is not None:
            self._step_optimizer(self.optimizer, gradients, gate)
            lr = 0.0  # the kernel still pulls and counts
        tensors = [self.values, gradients, self.source_values]
        runs_on_host_copies = self.values[0].device != gate.device  # the model's device has no kernels
        if runs_on_host_copies:
            tensors = [[tensor.detach().cpu() for tensor in group] for group in tensors]
            loss_terms = None if loss_terms is None else loss_terms.cpu()
        values, gradients, source_values = tensors
        native.weight_update(values, gradients, source_values, gate, loss_terms, lr, self._options.pull, self.counters)
        if runs_on_host_copies:
            copy_tensors(self.values, values)

    def create_savepoint(self) -> WeightsSavepoint:
        optimizer_state = None if self.optimizer is None else copy.deepcopy(self.optimizer.state_dict())
        return WeightsSavepoint(clone_tensors([*self.values, self.counters]), optimizer_state)

    def roll_back(self, savepoint: WeightsSavepoint) -> None:
        copy_tensors([*self.values, self.counters], savepoint.tensors)
        if self.optimizer is not None and savepoint.optimizer_state is not None:
            self.optimizer.load_state_dict(savepoint.optimizer_state)

    def build_entries(self) -> tuple[dict[str, Tensor], dict[str, Any] | None]:
        """Return copies of the saved tensors, and the rest of the optimizer's state as JSON values."""
        entries = add_prefix("network.model", dict(zip(self.names, self.values, strict=True)))
        entries |= add_prefix("counters", {name: value.cpu() for name, value in self.get_counters().items()})
        optimizer_metadata = None
        if self.optimizer is not None:
            optimizer_entries, optimizer_metadata = flatten_optimizer_state(self.optimizer)
            entries |= optimizer_entries
        return dict(zip(entries, clone_tensors(entries.values()), strict=True)), optimizer_metadata

    def load_entries(self, entries: Mapping[str, Tensor], optimizer_metadata: Any) -> None:
        """The inverse of `build_entries`."""
        copy_tensors(self.values, [entries[f"network.model.{name}"] for name in self.names])
        for name, counter in self.get_counters().items():
            counter.copy_(entries[f"counters.{name}"])
        if self.optimizer is not None:
            state: dict[int, dict[str, Any]] = {}
            for key, value in copy.deepcopy(
                select_section(entries, "optimizer") | optimizer_metadata["values"]
            ).items():
                index, _, name = key.partition(".")
                state.setdefault(int(index), {})[name] = value
            _load_optimizer_state(self.optimizer, {"state": state, "param_groups": optimizer_metadata["groups"]})

    def _create_optimizer(self) -> torch.optim.Optimizer | None:
        self.enable_gradients()
        if self.optimizer_factory is None or not self.values:
            return None
        optimizer = self.optimizer_factory(list(self.values))
        parameters = [value for group in getattr(optimizer, "param_groups", []) for value in group["params"]]
        if not parameters or not set(parameters) <= set(self.values):
            raise ValueError(f"optimizer must return an Optimizer of the parameters it is given, got {optimizer!r}")
        return optimizer

    def _step_optimizer(self, optimizer: torch.optim.Optimizer, gradients: list[Tensor], gate: Tensor) -> None:
        """The host decides on a skip here, since Adam moves the weights even on a zero gradient."""
        for value, gradient in zip(self.values, gradients, strict=True):
            value.grad = gradient.clone()  # autograd may return one tensor for two parameters
        if nn.utils.clip_grad_norm_(self.values, _MAX_GRADIENT_NORM).isfinite() and gate > 0:
            optimizer.step()
        optimizer.zero_grad()


def _load_optimizer_state(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """Load `saved` with its moments in their parameters' dtype, to which torch will stop casting them."""
    parameters = [value for group in optimizer.param_groups for value in group["params"]]
    state = {index: dict(values) for index, values in saved["state"].items()}
    for index, values in state.items():
        for name, value in values.items():
            if isinstance(value, Tensor) and value.is_floating_point() and name != "step":
                values[name] = value.to(parameters[index].dtype)
    optimizer.load_state_dict(saved | {"state": state})
