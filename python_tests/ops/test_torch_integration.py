"""What torch code expects of any operator, checked for all six."""

import subprocess
import sys

import pytest
import torch
from support.operator_oracle import assert_all_near
from torch.utils._python_dispatch import TorchDispatchMode

from pft3a_fast import ops, reference
from pft3a_fast.utils.synthetic import synthetic


def create_mask(x):
    return torch.arange(x.shape[0], device=x.device) % 3 > 0


def flatten_eigenpairs(module, x):
    values, vectors = module.top_eigh(x[:6], 3)
    return torch.cat([values, vectors.square().flatten()])


# Each takes x [n, 6] and returns one tensor.
CALLS = {
    "entropy": lambda module, x: module.entropy(x),
    "percentile_threshold": lambda module, x: module.percentile_threshold(x[:, 0], 0.7)[0],
    "masked_moments": lambda module, x: torch.vstack(module.masked_moments(x, create_mask(x))),
    "top_eigh": flatten_eigenpairs,
    "projected_kl": lambda module, x: module.projected_kl(x, create_mask(x), x[:6, :2], x[0, 0] ** 2),
    "objective": lambda module, x: module.objective(x[:, :2], x, subspace_dim=3).loss,
    "objective, no subspace": lambda module, x: module.objective(x[:, 0], x, subspace_dim=None).loss,
    "objective, through the basis": lambda module, x: (
        module.objective(x[:, :2], x, 0.6, 3, differentiate_basis=True).loss
    ),
}


@pytest.fixture(params=CALLS)
def call(request):
    return CALLS[request.param]


def create_rows(n=20):
    return 3 * synthetic(n, 6, decay=1)[1]


def run_with_gradient(function, x):
    """The upstream gradient of a sum has stride 0."""
    x = x.detach().requires_grad_()
    result = function(x)
    return result, *torch.autograd.grad(result.sum(), x)


def test_operator_accepts_strided_tensors(device, call):
    x = create_rows().to(device)
    expected = run_with_gradient(lambda x: call(ops, x), x)
    assert_all_near(expected, run_with_gradient(lambda x: call(reference, x), x.double()), 1e-4)
    unaligned = torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)
    for layout in (x.T.contiguous().T, x.repeat_interleave(2, 1)[:, ::2], unaligned):
        assert_all_near(run_with_gradient(lambda x: call(ops, x), layout), expected, 1e-6)


def test_operator_accepts_lazily_negated_tensors(device, call):
    x = create_rows().to(device).requires_grad_()
    expected = call(ops, x)
    upstream = torch.randn_like(expected)
    actual = call(ops, torch._neg_view(-x))
    assert_all_near(
        [actual, *torch.autograd.grad(actual, x, torch._neg_view(-upstream))],
        [expected, *torch.autograd.grad(expected, x, upstream)],
    )


def test_operator_accepts_imaginary_part_of_conjugate(device):
    values = torch.tensor([1 + 2j], device=device).conj().imag  # contiguous, and negated only lazily
    assert ops.percentile_threshold(values, 0.5)[0] == -2


def test_operator_accepts_lazy_zero_gradient(device, call):
    """The backward pass of `sgn` returns zeros without storage."""
    assert not run_with_gradient(lambda x: call(ops, x).sgn(), create_rows().to(device))[1].any()


def test_operator_accepts_slice_of_lazy_zero_gradient(device):
    """The backward pass of `cat` slices them, so their address is not null."""
    _, gradient = run_with_gradient(lambda x: torch.cat([x[0], ops.entropy(x)]).sgn(), create_rows().to(device))
    assert not gradient.any()


def test_operator_rejects_freed_storage(device):
    x = create_rows().to(device)
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="logits must hold data"):
        ops.entropy(x)


@pytest.mark.slow
@pytest.mark.not_emulated
def test_registered_operator_runs_without_private_torch_attributes():
    script = """
import torch
del torch._C._len_torch_dispatch_stack, torch._C._is_tracing
from pft3a_fast import ops, reference
torch.manual_seed(0)
x = torch.randn(20, 6, dtype=torch.float64, requires_grad=True)
actual, expected = (module.objective(x, x).loss for module in (ops, reference))
assert "GeneratedBackward" in actual.grad_fn.name(), actual.grad_fn
torch.testing.assert_close(*(torch.autograd.grad(loss, x) for loss in (actual, expected)))
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("module", [ops, reference])
def test_operator_ignores_autocast(device, call, module):
    x = create_rows().to(device)
    expected = run_with_gradient(lambda x: call(module, x), x)
    with torch.autocast(device.type, torch.bfloat16):
        actual = run_with_gradient(lambda x: call(ops, x), x) if module is ops else (call(reference, x), expected[1])
    assert_all_near(actual, expected)


def test_operator_runs_in_inference_mode(device, call):
    expected = call(ops, create_rows().to(device))
    with torch.inference_mode():
        assert torch.equal(call(ops, create_rows().to(device)), expected)


@pytest.mark.not_emulated
@pytest.mark.parametrize("name", [name for name in CALLS if name not in ("objective", "objective, no subspace")])
def test_operator_passes_gradcheck(name):
    """The other two hold the basis and the floor constant, so their gradient is not the loss's derivative."""
    assert torch.autograd.gradcheck(lambda x: CALLS[name](ops, x), create_rows().double().requires_grad_())


@pytest.mark.parametrize("name", [name for name in CALLS if name != "percentile_threshold"])
def test_operator_rejects_second_derivative(device, name):
    x = create_rows().to(device).requires_grad_()
    (gradient,) = torch.autograd.grad(CALLS[name](ops, x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="first derivatives only"):
        gradient.square().sum().backward()


@pytest.mark.not_emulated
def test_operator_rejects_forward_mode():
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward mode"):
        ops.entropy(torch.autograd.forward_ad.make_dual(create_rows(), create_rows()))
    with pytest.raises(NotImplementedError, match="forward mode"):
        torch.func.jvp(ops.entropy, (create_rows(),), (create_rows(),))


@pytest.mark.not_emulated
@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.slow
def test_operator_supports_vmap_of_grad(device, call):
    batches = torch.stack([create_rows(), create_rows(25)[5:]]).to(device)
    actual = torch.vmap(torch.func.grad(lambda x: call(ops, x).sum()))(batches)
    assert_all_near(actual, [run_with_gradient(lambda x: call(ops, x), x)[1] for x in batches], 1e-6)


def test_operator_infers_shape_on_meta_device(call):
    assert call(ops, create_rows().to("meta")).shape == call(ops, create_rows()).shape


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator.namespace == "pft3a_fast":
            self.calls[operator] = arguments
        return operator(*arguments, **(options or {}))


@pytest.mark.not_emulated
@pytest.mark.slow
def test_operator_passes_opcheck(device, call):
    with OperatorRecorder() as recorder:
        run_with_gradient(lambda x: call(ops, x), create_rows().T.contiguous().T.to(device))
    assert recorder.calls
    for operator, arguments in recorder.calls.items():
        differentiable = not operator.name().endswith(("backward", "split"))
        arguments = [
            value.detach().requires_grad_(differentiable and value.is_floating_point())
            if isinstance(value, torch.Tensor)
            else value
            for value in arguments
        ]
        torch.library.opcheck(operator, arguments)


@pytest.mark.not_emulated
@pytest.mark.slow
def test_operator_compiles_to_one_graph_with_dynamic_rows(device, call):
    torch.compiler.reset()
    compiled = torch.compile(lambda x: call(ops, x), fullgraph=True, dynamic=True, backend="aot_eager")
    for n in (20, 33, 150):
        x = create_rows(n).to(device)
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_all_near(run_with_gradient(compiled, x), run_with_gradient(lambda x: call(ops, x), x), 1e-6)


@pytest.mark.not_emulated
@pytest.mark.slow
def test_objective_compiles_with_inductor(device):
    def compute_loss(x):
        return ops.objective(x, x).loss

    x = create_rows().T.contiguous().T.to(device)
    assert_all_near(
        run_with_gradient(torch.compile(compute_loss, fullgraph=True), x), run_with_gradient(compute_loss, x), 1e-6
    )


@pytest.mark.not_emulated
@pytest.mark.slow
def test_objective_exports_with_dynamic_rows(device):
    class Loss(torch.nn.Module):
        def forward(self, x):
            return ops.objective(x[:, 0], x).loss

    program = torch.export.export(Loss(), (create_rows().to(device),), dynamic_shapes=[{0: torch.export.Dim.AUTO}])
    x = create_rows(50).to(device)
    assert_all_near(run_with_gradient(program.module(), x), run_with_gradient(Loss(), x))
