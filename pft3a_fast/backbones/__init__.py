"""The paper's three backbones, each called with one float tensor [n, d], and a trainer for them."""

from pft3a_fast.backbones.models import BACKBONES, build
from pft3a_fast.backbones.published import load_published
from pft3a_fast.backbones.training import TrainingHistory, select_held_out_indices, train

__all__ = ["BACKBONES", "TrainingHistory", "build", "load_published", "select_held_out_indices", "train"]
