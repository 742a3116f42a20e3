"""The method: one step on a model's private copy, and the state that it keeps."""

from pft3a_fast.adapter.options import Options
from pft3a_fast.adapter.pft3a import PFT3A
from pft3a_fast.adapter.trainable_weights import TrainableWeights
