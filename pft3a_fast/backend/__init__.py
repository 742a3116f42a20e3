"""Loads the native module, and decides whether its kernels or the PyTorch reference process a tensor."""

import contextlib
import contextvars
import functools
import re
import threading
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch  # first, so that the native module shares torch's OpenMP runtime

_PACKAGE_DIRECTORY = Path(__file__).parents[1]

try:
    import pft3a_fast._native as native
except ModuleNotFoundError as error:
    raise ImportError(f"the kernels are not compiled: run `pip install .` in {_PACKAGE_DIRECTORY.parent}") from error

# Returns why a GPU's kernels must not run, or "".
KernelVerifier = Callable[[torch.device], str]

_verify_kernels: KernelVerifier  # set when `pft3a_fast` is imported
_verification_results: dict[torch.device, str] = {}  # by GPU, as from a KernelVerifier
_verification_lock = threading.Lock()
_skips_verification = contextvars.ContextVar("skips_verification", default=False)


def build_info() -> dict[str, Any]:
    """Describe the build. `"cuda"` says whether it has CUDA kernels, and `"cuda_off_reason"` why not."""
    build_facts = {name: None if value == "" else value for name, value in native.build_facts().items()}
    gpus = {}
    for index in range(torch.cuda.device_count()):
        gpu = torch.device("cuda", index)
        status = _verification_results.get(gpu) or explain_unusable_gpu(gpu) or "usable"
        gpus[f"{gpu} {torch.cuda.get_device_name(gpu)}"] = status
    return {**build_facts, "torch": str(torch.__version__), "gpus": gpus}


def supports_capability(architectures: str, capability: tuple[int, int]) -> bool:
    """Return whether code for `architectures`, such as "80-real;90-virtual", runs on a GPU of `capability`.

    Machine code also runs on later minor versions, and PTX on all later GPUs, unless a suffix narrows that.
    """
    for major, minor, suffix, code_type in re.findall(r"(\d+)(\d)([af]?)-(real|virtual)", architectures):
        min_capability = int(major), int(minor)
        if suffix == "a":
            max_capability = min_capability
        elif suffix == "f" or code_type == "real":
            max_capability = int(major), 9
        else:
            max_capability = capability
        if min_capability <= capability <= max_capability:
            return True
    return False


def explain_unusable_gpu(gpu: torch.device) -> str:
    """Return why the kernels cannot start on `gpu`, or "". Creates no CUDA context, which would take 500 MB."""
    if reason := native.cuda_unusable_reason(gpu.index):
        return reason
    architectures = native.build_facts()["cuda_architectures"]
    major, minor = torch.cuda.get_device_capability(gpu)
    if supports_capability(architectures, (major, minor)):
        return ""
    return f"they were built for {architectures}; reinstall with TORCH_CUDA_ARCH_LIST={major}.{minor}"


def explain_missing_kernels(device: torch.device, dtype: torch.dtype) -> str:
    """Return why no native kernel takes such a tensor, or "" if one does. A GPU's first call verifies its kernels."""
    if device.type == "cpu":
        return ""
    if device.type != "cuda":
        return f"there are no kernels for {device.type} tensors"
    if dtype == torch.float64:
        return "the CUDA kernels do not take float64"
    if _skips_verification.get():
        return ""
    gpu = device if device.index is not None else torch.device("cuda", torch.cuda.current_device())
    reason = _verification_results[gpu] if gpu in _verification_results else _verify_once(gpu)
    return reason and f"the CUDA kernels cannot run on {gpu}: {reason}"


def is_verified(device: torch.device) -> bool:
    """Return whether the kernels of `device` are known to work, so that a caller may cache its choice of them."""
    return device.type == "cpu" or _verification_results.get(device) == ""


def set_kernel_verifier(verifier: KernelVerifier) -> None:
    """Install the function that a GPU's first call runs. It is injected, because it depends on the operators."""
    global _verify_kernels
    _verify_kernels = verifier


@contextlib.contextmanager
def skip_verification() -> Iterator[None]:
    """Let the current thread run unverified kernels, as the verifier must."""
    token = _skips_verification.set(True)
    try:
        yield
    finally:
        _skips_verification.reset(token)


def _verify_once(gpu: torch.device) -> str:
    with _verification_lock:
        if gpu not in _verification_results:
            reason = explain_unusable_gpu(gpu)
            if not reason and torch.cuda.is_current_stream_capturing():
                return ""  # a capture cannot synchronize: it runs without clusters, and the next call verifies
            _verification_results[gpu] = reason or _verify_kernels(gpu)
        return _verification_results[gpu]


@functools.cache
def warn_reference_fallback(reason: str) -> None:
    """Warn that the reference runs in place of the kernels, once for each `reason`."""
    message = f"pft3a_fast runs its slower PyTorch reference, because {reason}"
    warnings.warn(message, RuntimeWarning, stacklevel=2, skip_file_prefixes=(str(_PACKAGE_DIRECTORY),))
