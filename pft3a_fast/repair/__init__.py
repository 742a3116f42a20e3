"""Repairs the cells that a unit error, a sentinel or a failed join has broken, and no cell inside the valid range."""

from pft3a_fast.repair.diagnostics import RepairDiagnostics
from pft3a_fast.repair.module import RepairModule
from pft3a_fast.repair.repairer import OVERRULE_ROW_COUNT, CellRepairer
from pft3a_fast.repair.source_ranges import SourceRanges
