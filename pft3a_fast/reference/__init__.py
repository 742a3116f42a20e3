"""The operators in plain PyTorch, with the signatures of `pft3a_fast.ops`. In float64 they are the tests' oracle."""

from pft3a_fast.common.results import EXCLUDED, SOURCE, TARGET, Objective, Split
from pft3a_fast.reference.adapter import PFT3A
from pft3a_fast.reference.entropy import entropy
from pft3a_fast.reference.masked_moments import masked_moments
from pft3a_fast.reference.objective import compute_objective_from_split, objective, split
from pft3a_fast.reference.paper_rule import PaperRule
from pft3a_fast.reference.percentile_threshold import percentile_threshold
from pft3a_fast.reference.projected_kl import projected_kl
from pft3a_fast.reference.top_eigh import top_eigh

__all__ = [
    "EXCLUDED",
    "PFT3A",
    "SOURCE",
    "TARGET",
    "Objective",
    "PaperRule",
    "Split",
    "compute_objective_from_split",
    "entropy",
    "masked_moments",
    "objective",
    "percentile_threshold",
    "projected_kl",
    "split",
    "top_eigh",
]
