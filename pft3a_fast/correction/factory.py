"""Chooses the corrector that a configuration asks for."""

import torch

from pft3a_fast.correction.config import CorrectionConfig
from pft3a_fast.correction.paper import PaperCorrector
from pft3a_fast.correction.protocol import Corrector
from pft3a_fast.correction.shift import ShiftCorrector
from pft3a_fast.correction.source import SourceStatistics


def create_corrector(
    config: CorrectionConfig,
    class_count: int,
    column_count: int,
    device: torch.device,
    source: SourceStatistics | None,
) -> Corrector:
    """Return a new corrector. A single logit counts as two classes."""
    config.check_class_count(class_count)
    config.check_source(source is not None and source.has_labels)
    if config.tests_for_shift:
        return ShiftCorrector(config, class_count, column_count, device, source)
    return PaperCorrector(config, class_count, device)
