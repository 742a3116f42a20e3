"""Streams of labelled rows: how one is served, and the synthetic shifts that can be applied to one."""

from pft3a_fast.shifts.serving import serve_stream
from pft3a_fast.shifts.synthetic_shifts import (
    ORDERED_STREAMS,
    RARE_POSITIVE_STREAMS,
    SYNTHETIC_SHIFTS,
    Stream,
    StreamKind,
    order_by_quartile,
    rank_numeric_columns,
)
