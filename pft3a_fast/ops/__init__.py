"""Differentiable operators on native CPU and CUDA kernels. See docs/operators.md."""

from pft3a_fast.common.results import EXCLUDED, SOURCE, TARGET, Objective
from pft3a_fast.ops import stages
from pft3a_fast.ops.entropy import entropy
from pft3a_fast.ops.masked_moments import masked_moments
from pft3a_fast.ops.objective import objective
from pft3a_fast.ops.percentile_threshold import percentile_threshold
from pft3a_fast.ops.projected_kl import projected_kl
from pft3a_fast.ops.top_eigh import top_eigh

__all__ = [
    "EXCLUDED",
    "SOURCE",
    "TARGET",
    "Objective",
    "entropy",
    "masked_moments",
    "objective",
    "percentile_threshold",
    "projected_kl",
    "stages",
    "top_eigh",
]
