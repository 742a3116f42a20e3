"""How the native module reads tensors through DLPack."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode

from pft3a_fast import reference
from pft3a_fast.backend import native

LAYOUT_ASSERTIONS = """
#include <ATen/dlpack.h>
#include "binding/dlpack.h"
using namespace pft3a::dlpack;
#define SAME_MEMBER(Ours, ours, Theirs, theirs) \\
  static_assert(offsetof(Ours, ours) == offsetof(Theirs, theirs) && sizeof(Ours::ours) == sizeof(Theirs{}.theirs));
SAME_MEMBER(Tensor, data, DLTensor, data)
SAME_MEMBER(Tensor, device_type, DLTensor, device.device_type)
SAME_MEMBER(Tensor, device_id, DLTensor, device.device_id)
SAME_MEMBER(Tensor, ndim, DLTensor, ndim)
SAME_MEMBER(Tensor, type_code, DLTensor, dtype.code)
SAME_MEMBER(Tensor, bits, DLTensor, dtype.bits)
SAME_MEMBER(Tensor, shape, DLTensor, shape)
SAME_MEMBER(Tensor, strides, DLTensor, strides)
SAME_MEMBER(Tensor, byte_offset, DLTensor, byte_offset)
SAME_MEMBER(ExchangeApi, major_version, DLPackExchangeAPI, header.version.major)
SAME_MEMBER(ExchangeApi, dltensor_from_py_object_no_sync, DLPackExchangeAPI, dltensor_from_py_object_no_sync)
SAME_MEMBER(ExchangeApi, current_work_stream, DLPackExchangeAPI, current_work_stream)
static_assert(sizeof(Tensor) == sizeof(DLTensor) && kMajorVersion == DLPACK_MAJOR_VERSION);
static_assert(+kCpu == +kDLCPU && +kCuda == +kDLCUDA && +kCudaHost == +kDLCUDAHost);
static_assert(+kInt == +kDLInt && +kUInt == +kDLUInt && +kFloat == +kDLFloat);
static_assert(+kBFloat == +kDLBfloat && +kBool == +kDLBool);
"""


class TensorSubclass(torch.Tensor):
    pass


def compute_entropy(logits):
    entropy = torch.empty(len(logits), device=logits.device)
    native.entropy(logits, entropy)
    return entropy


@pytest.mark.not_emulated
@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_dlpack_declarations_match_torch_header():
    include_directories = Path(torch.__file__).parent / "include", Path(__file__).parents[2] / "csrc"
    command = ["c++", "-std=c++17", "-fsyntax-only", *(f"-I{path}" for path in include_directories), "-xc++", "-"]
    result = subprocess.run(command, input=LAYOUT_ASSERTIONS, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    "convert",
    [
        pytest.param(torch.nn.Parameter, id="parameter"),
        pytest.param(lambda x: x.requires_grad_() * 2, id="non-leaf"),
        pytest.param(lambda x: x.as_subclass(TensorSubclass), id="subclass"),
        pytest.param(lambda x: x[2:], id="storage offset"),
        pytest.param(lambda x: x[:1].expand(4, 3), id="stride 0"),
        pytest.param(lambda x: x[:, :1], id="strided column"),
        pytest.param(lambda x: x[:0].T.contiguous().T, id="empty"),
        pytest.param(torch._neg_view, id="negative bit"),
    ],
)
def test_input_is_read_in_any_form(device, convert):
    logits = convert(torch.randn(6, 3, device=device))
    torch.testing.assert_close(compute_entropy(logits), reference.entropy(logits).as_subclass(torch.Tensor))


@pytest.mark.parametrize("start", [0, 2])
def test_lazy_zeros_are_read_as_zeros(device, start):
    logits = torch._efficientzerotensor((6, 3), device=device)[start:]
    assert torch.equal(compute_entropy(logits), compute_entropy(torch.zeros(6 - start, 3, device=device)))


@pytest.mark.parametrize("start", [0, 2])
def test_freed_storage_is_rejected(device, start):
    logits = torch.randn(6, 3, device=device)[start:]
    logits.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="logits must hold data"):
        compute_entropy(logits)


@pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")
@pytest.mark.parametrize(
    ("convert", "error", "message"),
    [
        (torch.Tensor.numpy, TypeError, "logits must be a tensor, got <class 'numpy.ndarray'>"),
        (torch.Tensor.short, TypeError, "logits must be float32 or .* got torch.int16"),
        (torch.Tensor.cfloat, TypeError, "logits must be float32 or .* got torch.complex64"),
        (torch.Tensor.flatten, ValueError, r"logits must have shape \[any, any\], got \[18\]"),
        (torch.Tensor.to_sparse, ValueError, "logits must be a dense tensor"),
        (lambda x: x.to("meta"), ValueError, "logits must .* on cpu or cuda"),
        (lambda x: FakeTensorMode().from_tensor(x), ValueError, "logits must .* data"),
    ],
)
def test_unreadable_input_is_rejected(convert, error, message):
    with pytest.raises(error, match=message):
        native.entropy(convert(torch.zeros(6, 3)), torch.empty(6))


@pytest.mark.parametrize("convert", [lambda x: x[::2], lambda x: torch._neg_view(x[:6])], ids=["strided", "negated"])
def test_output_that_would_need_copy_is_rejected(device, convert):
    with pytest.raises(ValueError, match="entropy must be contiguous and not lazy"):
        native.entropy(torch.zeros(6, 3, device=device), convert(torch.empty(12, device=device)))


@pytest.mark.gpu
def test_tensor_on_second_device_is_rejected():
    with pytest.raises(ValueError, match="entropy must be on cuda:0, got cpu"):
        native.entropy(torch.zeros(6, 3, device="cuda:0"), torch.empty(6))


@pytest.mark.gpu
def test_kernel_runs_on_current_stream():
    """A capture records only the launches on its own stream."""
    logits = torch.randn(6, 3, device="cuda")
    graph = torch.cuda.CUDAGraph()
    compute_entropy(logits)
    with torch.cuda.graph(graph):
        entropy = compute_entropy(logits)
    logits.normal_()
    graph.replay()
    torch.testing.assert_close(entropy, reference.entropy(logits))
