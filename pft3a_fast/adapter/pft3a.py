"""The public adapter, which delegates to the dispatcher, the step, the state and the checkpointer."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Concatenate, Literal, Self

import torch
from torch import Tensor, nn

from pft3a_fast import wrapper
from pft3a_fast.adapter import checkpoint
from pft3a_fast.adapter.adaptation_step import AdaptationStep
from pft3a_fast.adapter.adapter_state import AdapterState
from pft3a_fast.adapter.dispatcher import CallDispatcher
from pft3a_fast.adapter.options import Options
from pft3a_fast.adapter.replicas import ReplicaPayload, Replicas
from pft3a_fast.adapter.source import Source
from pft3a_fast.adapter.trainable_weights import OptimizerFactory, TrainableWeights
from pft3a_fast.backend import explain_missing_kernels
from pft3a_fast.compat import adapter_pickles, adapter_states
from pft3a_fast.online import flatten_diagnostics
from pft3a_fast.utils.files import PathLike, read_tensors, write_tensors
from pft3a_fast.utils.freezing import FROZEN, Freezable
from pft3a_fast.utils.modes import run_single_threaded
from pft3a_fast.utils.torch_private import IncompatibleKeys

_OPTION_NAMES = tuple(Options().get_keywords())


def _lock_state[**Parameters, Result](
    method: Callable[Concatenate["PFT3A", Parameters], Result],
) -> Callable[Concatenate["PFT3A", Parameters], Result]:
    """Run `method` under the call's lock and modes, with the current CUDA stream ordered after the last update."""

    @functools.wraps(method)
    def run_method(self: "PFT3A", /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        def run_after_update() -> Result:
            self._dispatcher.wait_for_update()
            return method(self, *args, **kwargs)

        return self._run_exclusively(run_after_update)

    return run_method


class PFT3A(wrapper.Adapter, Freezable):
    """Wraps a classifier, and adapts a private copy of it to the unlabelled batches that it serves.

    >>> model = PFT3A(model, source_rows=validation_rows, source_labels=validation_labels)
    >>> logits = model(x)

    Args:
        model: any `nn.Module` that returns class scores. It is never changed.
        source_rows: held-out rows like the training data, as the model's input or a tuple of its arguments.
        source_labels: the class index of each of `source_rows`.
        source_prior: the class shares in training.
        column_names: of the input columns, for `diagnostics()`.
        calibrate: False adds no correction to the logits.
        shift_test: False uses the paper's correction, whether or not the inputs show a shift.
        realign: names or indices of stationary columns, which get their source mean and deviation back; True is all.
        output: "model" keeps the model's scale; "calibrated", which needs `source_labels`, calibrates the scores.
        max_accuracy_cost: the most that an unconfirmed correction may be expected to lose; None lifts the cap.
        zeta: the share of a batch, by lowest entropy, that stands in for the source.
        subspace_dim: directions of the features to align; None aligns them all.
        kl_weight, entropy_weight: of the loss's two terms.
        lr: 0 keeps the weights fixed.
        pull: the share of the way back to the source weights, after each update.
        parameters: which adapt, as names, modules or parameters, or a test on the name.
        optimizer: a function from the parameters to a torch optimizer, in place of the fused SGD.
        head: the module whose input is the features, or its name. Detected if None.
        scores: "logits", "probabilities" or "log_probabilities". Detected if None.
        cuda_graphs: False runs eagerly.
        process_group: replicas that adapt together; give them a `torch.distributed` group of their own.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        source_rows: Any = None,
        source_labels: Any = None,
        source_prior: Sequence[float] | Any = None,
        column_names: Sequence[str] | None = None,
        calibrate: bool = True,
        shift_test: bool = True,
        realign: bool | Sequence[str | int] = False,
        output: Literal["model", "calibrated"] = "model",
        max_accuracy_cost: float | None = Options.max_accuracy_cost,
        zeta: float = Options.zeta,
        subspace_dim: int | None = Options.subspace_dim,
        kl_weight: float = Options.kl_weight,
        entropy_weight: float = Options.entropy_weight,
        lr: float = Options.lr,
        pull: float = Options.pull,
        parameters: wrapper.ParameterSelection | None = None,
        optimizer: OptimizerFactory | None = None,
        head: str | nn.Module | None = None,
        scores: wrapper.ScoreKind | None = None,
        cuda_graphs: bool = True,
        process_group: Any = None,
    ) -> None:
        keywords = locals()
        options = Options(**{name: keywords[name] for name in _OPTION_NAMES})
        if isinstance(column_names, str):
            raise ValueError(f"column_names must list a name for each input column, got {column_names!r}")
        for message in options.list_ignored_options(parameters, optimizer):
            warnings.warn(message, stacklevel=2)
        super().__init__(model, head, scores)
        runner = self.network
        names = wrapper.select_parameters(model, parameters)
        if parameters is None:
            sparse_tables = wrapper.find_large_sparse_tables(runner.model)
            names = [name for name in names if name not in sparse_tables]
        run = functools.partial(self._run_exclusively, run_single_threaded)
        model_fingerprint = run(wrapper.compute_fingerprint, runner.model)
        self.weights = run(TrainableWeights, runner.model, names, options, optimizer)
        source = run(Source.from_rows, runner, source_rows, source_labels, options.source_prior)
        if source.profile is not None and not (options.shift_test or options.realign):
            raise ValueError("source_rows needs shift_test or realign, so one must be True, got neither")
        if column_names is not None:
            source = dataclasses.replace(source, column_names=list(map(str, column_names)))
        is_replicated = process_group is not None
        self._state = run(AdapterState, runner, self.weights, options, source, is_replicated)
        self._step = AdaptationStep(runner, self._state, options, is_replicated)
        self._replicas = Replicas(process_group, self._step.update_from_replicas) if is_replicated else None
        self._dispatcher = CallDispatcher(self._step, self._replicas)
        self._checkpointer = checkpoint.Checkpointer(self._state, runner.model, model_fingerprint, options)

    @classmethod
    def paper(cls, model: nn.Module, **options: Any) -> Self:
        """The method as published, which corrects towards balanced classes whether or not anything has shifted."""
        return cls(model, **{"shift_test": False, "max_accuracy_cost": None, **options})

    @property
    def options(self) -> Options:
        return self._step.options

    @property
    def revision(self) -> int:
        """A number that changes whenever the state may have."""
        return self._state.online.revision

    def _predict_batch(self, batch: wrapper.Batch, probabilities: bool) -> Any:
        return self._dispatcher.dispatch_call(batch, probabilities, id(self) in FROZEN.get())

    @_lock_state
    def warmup(self, /, *args: Any, **kwargs: Any) -> None:
        """Do the one-off work for calls like this one, of any size up to its own. The state does not change."""
        batch = run_single_threaded(self._parse_call, args, kwargs)
        if batch.row_count == 0:
            raise ValueError("warmup needs as many rows as the largest call will have, got 0")
        run_single_threaded(self._dispatcher.warm_up, batch, self.is_frozen)

    @_lock_state
    def feedback(self, /, *args: Any, labels: Any, **kwargs: Any) -> None:
        """Learn from rows whose classes have become known: the model's own arguments, and a class index for each."""
        self.check_not_frozen("feedback")
        batch = self._parse_call(args, kwargs)
        self._dispatcher.prepare_call(batch)
        self._step.add_feedback(batch, labels)

    @_lock_state
    def snapshot(self) -> nn.Module:
        """Return a plain module that predicts as this adapter does inside `frozen()`, for export."""
        state = self._state
        stages = state.online.stages
        if not state.class_count:
            return wrapper.build_snapshot(self.network, None, {}, 1.0, None)
        slices = state.layout.column_slices
        repairs = {name: stages.repairer.build_module(span.start, span.stop) for name, span in slices.items()}
        repairs = {name: module for name, module in repairs.items() if module is not None}
        return wrapper.build_snapshot(self.network, state.layout, repairs, *stages.corrector.get_output_transform())

    @_lock_state
    def reset(self) -> None:
        """Forget the stream."""
        self._state.reset()
        self._dispatcher.start_stream()

    @_lock_state
    def synchronize(self) -> None:
        """With a `process_group`, wait until every replica has called this; they are then identical."""
        state = self._state
        if self._replicas is None:
            return
        if not state.class_count:
            raise RuntimeError("synchronize() needs the number of classes: call the adapter, or warmup(x), first")
        statistics = torch.zeros(
            state.online.stages.corrector.statistics_size, dtype=torch.float64, device=state.device
        )
        logits = torch.zeros(1, state.class_count, dtype=torch.float32, device=state.device)
        self._replicas.synchronize(ReplicaPayload.pack(statistics, [], self.weights.values, logits))
        state.mark_changed()

    @_lock_state
    def diagnostics(self) -> dict[str, Any]:
        """Return the verdict, the correction, counters and the back end. On a GPU this waits for the last update."""
        counters = {name: value.item() for name, value in self.weights.get_counters().items()}
        weight = next(self.network.parameters(), self.weights.counters)
        return {
            **self._state.online.get_diagnostics(),
            **{name: int(value) if name.endswith("updates") else value for name, value in counters.items()},
            "adapted_parameters": list(self.weights.names),
            "backend": "reference" if explain_missing_kernels(weight.device, weight.dtype) else weight.device.type,
            **self._dispatcher.get_diagnostics(),
            "replicas": self._replicas and dict(self._replicas.diagnostics),
        }

    @_lock_state
    def get_metrics(self) -> dict[str, float]:
        """Return the numbers of `diagnostics()` under stable names that are valid in Prometheus; NaN is unknown."""
        return flatten_diagnostics(self.diagnostics(), self._state.class_count)

    def save(self, path: PathLike) -> None:
        """Write the state, atomically. It includes up to 255 buffered input rows."""
        write_tensors(path, self.state_dict(), checkpoint.KIND, checkpoint.VERSION)

    def load(self, path: PathLike) -> None:
        """Continue from a file that an adapter of the same model, options and source rows saved."""
        entries, _ = read_tensors(path, (checkpoint.KIND, *adapter_states.FILE_KINDS), checkpoint.VERSION)
        try:
            self.load_state_dict(entries)
        except ValueError as error:
            raise ValueError(f"cannot load {path}: {error}") from error

    @_lock_state
    def state_dict(self, *, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> Any:
        """Return a copy of all that has been learned, which later calls leave alone."""
        destination = {} if destination is None else destination
        for key, value in self._checkpointer.build_state_dict().items():
            destination[prefix + key] = value
        return destination

    @_lock_state
    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Load the whole state or raise, and always copy. `strict=False` allows unexpected keys."""
        unexpected_keys = self._checkpointer.load_state_dict(state_dict, strict)
        self._dispatcher.start_stream()
        return IncompatibleKeys([], unexpected_keys)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *hook_arguments: Any) -> None:
        """What a parent module's `load_state_dict` calls."""
        keys = [key for key in state_dict if key.startswith(prefix)]
        if keys:
            self.load_state_dict({key.removeprefix(prefix): state_dict.pop(key) for key in keys})
            for name, child in self.named_children():  # torch loads them next, and must find nothing to change
                state_dict |= child.state_dict(prefix=f"{prefix}{name}.", keep_vars=True)

    @_lock_state
    def _prepare_inspection(self) -> None:
        self.weights.enable_gradients()

    @_lock_state
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "PFT3A":
        addresses = self._list_addresses()
        super()._apply(fn, recurse)
        if addresses != self._list_addresses():
            self._state.handle_moved_parameters()
            self._dispatcher.invalidate_caches()
        return self

    def _list_addresses(self) -> list[int]:
        tensors = *self.parameters(), *self.buffers()
        return [tensor.data_ptr() for tensor in tensors if tensor.layout is torch.strided]

    @_lock_state
    def __getstate__(self) -> dict[str, Any]:
        """Return the source model, the options and the versioned state, copied between two calls."""
        if self._replicas is not None:
            raise TypeError("an adapter with a process_group cannot be copied; use state_dict() and load_state_dict()")
        options = self.options.get_keywords() | {
            "head": self.network.head,
            "scores": self.network.scores,
            "parameters": self.weights.names or None,
            "optimizer": self.weights.optimizer_factory,
        }
        with self.weights.use_source_values():
            model = wrapper.copy_model(self.network.model)
        return {
            "model": model,
            "options": options,
            "source": self._state.source.to_dict(),
            "state": self.state_dict(),
            "fingerprint": self._checkpointer.model_fingerprint,
        }

    def __setstate__(self, saved: dict[str, Any]) -> None:
        saved = adapter_pickles.upgrade_pickle(saved)
        PFT3A.__init__(self, saved["model"], source_rows=Source.from_dict(saved["source"]), **saved["options"])
        # The weights may have changed dtype since the state's fingerprint was taken.
        self._checkpointer = checkpoint.Checkpointer(
            self._state, self.network.model, saved["fingerprint"] or self._checkpointer.model_fingerprint, self.options
        )
        self.load_state_dict(saved["state"])

    __reduce_ex__: Any = object.__reduce_ex__  # the state is a copy already

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        clone = type(self).__new__(type(self))
        clone.__setstate__(self.__getstate__())
        return clone

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OPTION_NAMES:
            raise AttributeError(f"{name} is fixed at construction; build a new adapter")
        super().__setattr__(name, value)
