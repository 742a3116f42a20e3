"""The entropy of each row's softmax."""

from torch import Tensor

from pft3a_fast import reference
from pft3a_fast.backend import native
from pft3a_fast.common.precision import get_real_dtype
from pft3a_fast.ops.checks import check_logits, has_kernel, unsqueeze_single_logit
from pft3a_fast.ops.registry import allocate_gradient, define_operator

_backward_operator = define_operator(
    "entropy_backward(Tensor logits, Tensor grad_entropy) -> Tensor",
    allocate=allocate_gradient,
    fill=native.entropy_backward,
)
entropy_operator = define_operator(
    "entropy(Tensor logits) -> Tensor",
    allocate=lambda logits: logits.new_empty(logits.shape[0], dtype=get_real_dtype(logits)),
    fill=native.entropy,
    save=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    backward=lambda ctx, grad: _backward_operator(*ctx.saved_tensors, grad),
)


def entropy(logits: Tensor) -> Tensor:
    """Return the entropy `[n]`, in nats, of the softmax of `logits` `[n, K]`.

    A single logit `l`, in `[n]` or `[n, 1]`, stands for the pair `(0, l)`. A class masked with -inf has probability 0
    and a zero gradient. A row that holds NaN, +inf or only -inf gets NaN, and a zero gradient.
    """
    logits = unsqueeze_single_logit(logits)
    check_logits(logits)
    if not has_kernel(logits, class_count=logits.shape[1]):
        return reference.entropy(logits)
    return entropy_operator(logits)
