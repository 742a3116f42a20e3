"""Test-time adaptation for tabular torch classifiers, on fused C++/CUDA kernels."""

import pkgutil

# Python started in a checkout imports the source directory, which has no compiled module; this finds the installed one.
__path__ = pkgutil.extend_path(__path__, __name__)

from pft3a_fast import backend, ops, reference, selfcheck
from pft3a_fast.adapter import PFT3A
from pft3a_fast.backend import build_info

__all__ = ["PFT3A", "build_info", "ops", "reference"]

backend.set_kernel_verifier(selfcheck.choose_path)
