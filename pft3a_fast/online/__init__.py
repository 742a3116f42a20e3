"""Repairs and corrects a stream of batches. It knows no model: only input columns and logits."""

from pft3a_fast.online.corrector import CorrectorSavepoint, OnlineCorrector, ScoredBatch
from pft3a_fast.online.metrics import flatten_diagnostics
from pft3a_fast.online.modes import CallMode, select_call_mode
from pft3a_fast.online.source_profile import SourceProfile, compute_row_fingerprint
from pft3a_fast.online.stages import StageInitializer, Stages
