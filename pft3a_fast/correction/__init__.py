"""Corrects a classifier's logits for a shift in its traffic. It knows no model: only input columns and logits."""

from pft3a_fast.correction.config import CorrectionConfig, check_class_count, check_prior
from pft3a_fast.correction.diagnostics import VERDICTS
from pft3a_fast.correction.factory import create_corrector
from pft3a_fast.correction.logits import check_labels
from pft3a_fast.correction.paper import PaperCorrector
from pft3a_fast.correction.protocol import Corrector
from pft3a_fast.correction.row_buffer import STEP_ROWS, RowBuffer
from pft3a_fast.correction.shift import ShiftCorrector
from pft3a_fast.correction.source import MIN_SOURCE_ROWS, SourceStatistics
from pft3a_fast.correction.variation import select_source_rows
