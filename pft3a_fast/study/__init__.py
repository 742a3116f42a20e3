"""Compares adaptation methods on natural and synthetic shifts, and writes a report."""

from pft3a_fast.study.candidates import METHODS, Candidate, Source
from pft3a_fast.study.config import Grid, Settings
from pft3a_fast.study.report import write_report
from pft3a_fast.study.results import Results
from pft3a_fast.study.runner import run_study
from pft3a_fast.study.variants import PARTS, STREAMS

__all__ = [
    "METHODS",
    "PARTS",
    "STREAMS",
    "Candidate",
    "Grid",
    "Results",
    "Settings",
    "Source",
    "run_study",
    "write_report",
]
