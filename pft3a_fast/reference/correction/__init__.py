"""The default correction's kernels in plain float64 PyTorch, stage by stage.

`source`, `state` and `statistics` are `PackedTensorViews`, where the kernels take the flat arrays. The headers of the
same names in csrc/correction give the reasons.
"""

from pft3a_fast.reference.correction.stages import STAGES, update_correction
from pft3a_fast.reference.correction.statistics import accumulate_statistics, apply_correction
