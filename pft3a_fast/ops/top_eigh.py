"""The largest eigenpairs of a symmetric matrix."""

from torch import Tensor

from pft3a_fast import reference
from pft3a_fast.backend import native
from pft3a_fast.ops.checks import check_tensor, has_kernel
from pft3a_fast.ops.registry import allocate_gradient, define_operator
from pft3a_fast.utils.validation import check_integer


def _fill_gradient(matrix: Tensor, *other_tensors: Tensor) -> None:
    half = matrix * 0.5
    native.top_eigh_backward(half + half.t(), *other_tensors)


_backward_operator = define_operator(
    "top_eigh_backward(Tensor matrix, Tensor values, Tensor vectors, Tensor grad_values, Tensor grad_vectors) "
    "-> Tensor",
    allocate=allocate_gradient,
    fill=_fill_gradient,
)
top_eigh_operator = define_operator(
    "top_eigh(Tensor matrix, int k) -> (Tensor values, Tensor vectors)",
    allocate=lambda matrix, k: (matrix.new_empty(k), matrix.new_empty(matrix.shape[0], k)),
    fill=lambda matrix, k, values, vectors: native.top_eigh(matrix, values, vectors),
    save=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0], *output),
    backward=lambda ctx, *grads: (_backward_operator(*ctx.saved_tensors, *grads), None),
)


def top_eigh(matrix: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the `k` largest eigenvalues, descending, and their eigenvectors `[d, k]`, of a symmetric `matrix`.

    The matrix may be singular or indefinite; what is decomposed is `(matrix + matrix.T) / 2`. Signs of vectors are
    arbitrary. Gradients stay finite when eigenvalues repeat. Both results are NaN if the matrix is not finite or the
    solver could not verify them.
    """
    check_tensor("matrix", matrix, "[d, d]", 2)
    k = check_integer("k", k, 1)
    size = matrix.shape[1]
    if matrix.shape[0] != size:
        raise ValueError(f"matrix must be square, got shape {list(matrix.shape)}")
    if k > size:
        raise ValueError(f"k must be at most the matrix's size, {size}, got {k}")
    if not has_kernel(matrix, feature_count=size, direction_count=k, matrix_size=size):
        return reference.top_eigh(matrix, k)
    return top_eigh_operator(matrix if matrix.itemsize > 2 else matrix.float(), k)
