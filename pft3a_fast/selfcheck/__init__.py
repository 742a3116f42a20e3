"""Compares the kernels with the PyTorch reference: briefly at a GPU's first use, and fully in `pft3a info --check`."""

from pft3a_fast.selfcheck.comparison import CaseResult, choose_path, run_all_cases
