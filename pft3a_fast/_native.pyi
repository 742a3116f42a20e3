"""The compiled module. Its kernels write into outputs that the caller has allocated; csrc/common describes them."""

from typing import Any

from torch import Tensor

MAX_ROWS: int
MAX_FEATURES: int
MAX_CUDA_MATRIX_SIZE: int
MAX_CLASSES: int
MAX_DIRECTIONS: int
RELATIVE_VARIANCE_FLOOR: float
ABSOLUTE_VARIANCE_FLOOR: float
TARGET: int
SOURCE: int
EXCLUDED: int

def build_facts() -> dict[str, Any]: ...
def cuda_unusable_reason(device: int) -> str: ...
def cuda_use_clusters(device: int, enabled: bool) -> bool: ...
def create_stream(device: int) -> int: ...

# The operators

def entropy(logits: Tensor, entropy: Tensor) -> None: ...
def entropy_backward(logits: Tensor, grad_entropy: Tensor, grad_logits: Tensor) -> None: ...
def percentile_threshold(values: Tensor, q: float, row: Tensor | None, mask: Tensor) -> int: ...
def masked_moments(x: Tensor, mask: Tensor, mean: Tensor, covariance: Tensor) -> None: ...
def top_eigh(matrix: Tensor, values: Tensor, vectors: Tensor, status: Tensor | None = None) -> None: ...
def top_eigh_backward(
    matrix: Tensor, values: Tensor, vectors: Tensor, grad_values: Tensor, grad_vectors: Tensor, grad_matrix: Tensor
) -> None: ...
def projected_kl(
    x: Tensor,
    mask: Tensor,
    basis: Tensor,
    floor: Tensor,
    kl: Tensor,
    grad_floor: Tensor,
    projected: Tensor,
    slopes: Tensor,
) -> None: ...
def projected_kl_backward(
    mask: Tensor,
    basis: Tensor,
    projected: Tensor,
    slopes: Tensor,
    grad_kl: Tensor,
    grad_projected: Tensor | None,
    grad_x: Tensor,
) -> None: ...
def split(
    logits: Tensor,
    features: Tensor,
    row_count: Tensor | None,
    zeta: float,
    entropy: Tensor,
    groups: Tensor,
    counts: Tensor,
    threshold: Tensor,
) -> None: ...
def objective_forward(
    logits: Tensor,
    features: Tensor,
    zeta: float,
    directions: int,
    kl_weight: float,
    entropy_weight: float,
    loss: Tensor,
    kl: Tensor,
    mean_entropy: Tensor,
    entropy: Tensor,
    groups: Tensor,
    counts: Tensor,
    threshold: Tensor,
    values: Tensor,
    basis: Tensor,
    projected: Tensor,
    slopes: Tensor,
) -> None: ...
def objective(
    features: Tensor,
    entropy: Tensor,
    groups: Tensor,
    counts: Tensor,
    kl_weight: float,
    entropy_weight: float,
    terms: Tensor | tuple[Tensor, Tensor, Tensor],
    values: Tensor,
    basis: Tensor,
    projected: Tensor,
    slopes: Tensor,
    status: Tensor | None = None,
) -> None: ...
def objective_backward(
    logits: Tensor,
    features: Tensor,
    groups: Tensor,
    counts: Tensor,
    basis: Tensor,
    projected: Tensor,
    slopes: Tensor,
    grad_loss: Tensor | None,
    kl_weight: float,
    entropy_weight: float,
    grad_logits: Tensor,
    grad_features: Tensor,
) -> None: ...
def objective_gradients(
    logits: Tensor,
    features: Tensor,
    split: tuple[Tensor, ...] | float,
    row_count: Tensor | None,
    directions: int,
    kl_weight: float,
    entropy_weight: float,
    terms: Tensor,
    grad_logits: Tensor,
    grad_features: Tensor,
) -> None: ...

# The adapter's kernels

STEP_ROWS: int
PAPER_SCALARS: list[str]
PAPER_VECTORS: list[str]
UPDATE_COUNTERS: list[str]

def paper_statistics(logits: Tensor, groups: Tensor, counts: Tensor, zeta: float, statistics: Tensor) -> None: ...
def paper_update(classes: int, calibrate: bool, statistics: Tensor, state: Tensor) -> None: ...
def paper_apply(
    logits: Tensor, row_count: Tensor | None, max_cost: float, counted: bool, state: Tensor, corrected: Tensor | None
) -> None: ...
def weight_update(
    values: list[Tensor],
    gradients: list[Tensor],
    sources: list[Tensor],
    gate: Tensor,
    terms: Tensor | None,
    lr: float,
    pull: float,
    counters: Tensor,
) -> None: ...
def copy_cpu_rows(storages: list[Tensor], tensors: list[Tensor], start: int) -> bool: ...

# The default correction

type _Sizes = tuple[int, int, bool]

CORRECTION_CONSTANTS: dict[str, float]

def get_correction_layouts(sizes: _Sizes) -> dict[str, dict[str, list[int]]]: ...
def accumulate_statistics(
    sizes: _Sizes,
    source: Tensor,
    state: Tensor,
    columns: Tensor,
    logits: Tensor,
    row_count: Tensor | None,
    excluded_columns: Tensor | None,
    statistics: Tensor,
) -> None: ...
def update_correction(
    sizes: _Sizes,
    source: Tensor,
    state: Tensor,
    statistics: Tensor | None,
    logits: Tensor | None,
    row_count: Tensor | None,
    max_cost: float,
    only_stage: int | None,
) -> None: ...
def apply_correction(
    sizes: _Sizes,
    source: Tensor,
    state: Tensor,
    logits: Tensor,
    row_count: Tensor | None,
    is_counted: bool,
    output: Tensor,
) -> None: ...

# The repair

REPAIR_CONSTANTS: dict[str, float]
REPAIR_METHODS: dict[str, int]
REPAIR_SOURCE_FIELDS: list[str]
REPAIR_STATE_FIELDS: list[str]

def may_repair_cells(columns: Tensor, state: Tensor) -> bool: ...
def repair_cells(columns: Tensor, state: Tensor, output: Tensor) -> None: ...
def update_repair_plan(
    columns: Tensor, row_count: Tensor | None, source: Tensor, quantiles: Tensor, state: Tensor, precedes_output: bool
) -> None: ...
