"""The one way to torch's private attributes, any of which a new release may drop."""

import functools
import operator
import pkgutil
from collections.abc import Callable
from typing import Any

from torch.autograd.graph import _engine_run_backward
from torch.nn.modules.module import _IncompatibleKeys
from torch.utils import _python_dispatch


class TorchDispatchMode(_python_dispatch.TorchDispatchMode):
    """A base class for dispatch modes whose first use does not import Dynamo, which takes over a second."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


IncompatibleKeys = _IncompatibleKeys  # what `load_state_dict` returns
COMPILED_MODULE = "_orig_mod"  # the child in which torch.compile's wrapper keeps the model
hook_tables = operator.attrgetter("_forward_pre_hooks", "_forward_hooks", "_forward_hooks_with_kwargs")  # of a module
buffer_table = operator.attrgetter("_buffers")
write_count = operator.attrgetter("_version")  # of a tensor


def get_private(name: str, fallback: Any = None) -> Any:
    """Resolve a dotted `name` such as "torch._C._is_tracing", or return `fallback` if this torch lacks it."""
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        return fallback


# `autograd.grad` with None for an unused input. Given the outputs' gradients, it would spend a second importing sympy.
compute_gradients = functools.partial(
    _engine_run_backward,
    keep_graph=False,
    create_graph=False,
    allow_unreachable=True,
    accumulate_grad=False,
)


def mark_constant_when_compiled[Function: Callable[..., Any]](function: Function) -> Function:
    """What `torch.compiler.assume_constant_result` does, without the seconds that importing the compiler takes.

    A torch that ignores the mark breaks its graph at the function, and gives the same results.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function
