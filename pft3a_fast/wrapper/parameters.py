"""A model's parameters: which of them adapt, and whether two models have the same ones."""

from collections.abc import Callable, Iterable

from torch import Tensor, nn

from pft3a_fast.utils.files import hash_tensors
from pft3a_fast.wrapper.copying import strip_wrapper_names, unwrap_model

ParameterSelection = str | nn.Module | Tensor | Iterable[str | nn.Module | Tensor] | Callable[[str], bool]

_MAX_SPARSE_WEIGHT_COUNT = 1 << 20


def select_parameters(model: nn.Module, selection: ParameterSelection | None) -> list[str]:
    """Return the names of the selected parameters, tied ones once. None selects those that require gradients."""
    model = unwrap_model(model)
    parameters = {strip_wrapper_names(name): value for name, value in model.named_parameters(remove_duplicate=False)}
    if isinstance(selection, str | nn.Module | Tensor):
        selection = [selection]
    selected: list[Tensor] = []
    if selection is None:
        selected = [value for value in parameters.values() if value.requires_grad]
    elif callable(selection):
        selected = [value for name, value in parameters.items() if selection(name)]
    elif isinstance(selection, Iterable):
        selected = [value for selector in selection for value in _match_parameters(parameters, selector)]
    if selection is not None and not selected:
        raise ValueError(f"parameters must select a parameter (lr=0 keeps them all fixed), got {selection!r}")
    selected_ids = {id(value) for value in selected if value.is_floating_point()}
    return [strip_wrapper_names(name) for name, value in model.named_parameters() if id(value) in selected_ids]


def find_large_sparse_tables(model: nn.Module) -> set[str]:
    """Return the names of large sparse embeddings. They are fixed by default, as an update reads all of their rows."""
    return {
        name
        for prefix, module in model.named_modules()
        if getattr(module, "sparse", None) is True
        for name, value in module.named_parameters(prefix, recurse=False)
        if value.numel() > _MAX_SPARSE_WEIGHT_COUNT
    }


def compute_fingerprint(model: nn.Module) -> str:
    """Return a hash of the weights and buffers."""
    tensors = {
        f"{name}.{index}": tensor
        for name, value in model.state_dict().items()
        for index, tensor in enumerate(_extract_dense_tensors(value))
    }
    return hash_tensors(tensors)


def _match_parameters(parameters: dict[str, nn.Parameter], selector: str | nn.Module | Tensor) -> list[nn.Parameter]:
    if isinstance(selector, str):
        matches = [value for name, value in parameters.items() if f"{name}.".startswith(f"{selector}.")]
    else:
        member_ids = set(map(id, selector.parameters() if isinstance(selector, nn.Module) else [selector]))
        matches = [value for value in parameters.values() if id(value) in member_ids]
    if not matches:
        actual = repr(selector) if isinstance(selector, str) else f"a {type(selector).__name__} that is not the model's"
        raise ValueError(f"parameters must be among the model's, such as {list(parameters)[-3:]}, got {actual}")
    return matches


def _extract_dense_tensors(value: object) -> list[Tensor]:
    """Quantized layers store their weights in tuples, or in tensor subclasses that wrap other tensors."""
    if isinstance(value, Tensor) and hasattr(value, "__tensor_flatten__"):
        value = tuple(getattr(value, name) for name in value.__tensor_flatten__()[0])
    if isinstance(value, tuple):
        return [tensor for part in value for tensor in _extract_dense_tensors(part)]
    if isinstance(value, Tensor):
        return [value.dequantize() if value.is_quantized else value.to_dense()]
    return []
