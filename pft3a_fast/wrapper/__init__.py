"""Reads any torch classifier as logits and features, and returns changed logits in the model's own structure."""

from pft3a_fast.wrapper.base import Adapter
from pft3a_fast.wrapper.batch_norm import find_input_batch_norm
from pft3a_fast.wrapper.columns import ColumnLayout
from pft3a_fast.wrapper.copying import copy_model
from pft3a_fast.wrapper.inputs import Batch, get_autocast_device_type, get_autocast_dtype
from pft3a_fast.wrapper.outputs import ForwardResult, Output
from pft3a_fast.wrapper.parameters import (
    ParameterSelection,
    compute_fingerprint,
    find_large_sparse_tables,
    select_parameters,
)
from pft3a_fast.wrapper.runner import ModelRunner
from pft3a_fast.wrapper.scores import ScoreKind, compute_log_probabilities
from pft3a_fast.wrapper.snapshot import build_snapshot
