"""TableShift's HELOC task, built from FICO's raw file."""

from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.model_selection import train_test_split

from pft3a_fast.datasets.tableshift import from_frames
from pft3a_fast.datasets.task import Task
from pft3a_fast.tables import read_table
from pft3a_fast.utils.files import PathLike

FILE_NAME = "heloc_dataset_v1.csv"
ORIGIN = "FICO, after registering: https://community.fico.com/s/explainable-machine-learning-challenge"

_LABEL_COLUMN = "RiskPerformance"
_DOMAIN_COLUMN = "ExternalRiskEstimate"
_CATEGORICAL_COLUMNS = ["MaxDelq2PublicRecLast12M", "MaxDelqEver"]
_MAX_SOURCE_ESTIMATE = 63
_SEED = 264738  # TableShift's


def read_heloc(path: PathLike) -> Task:
    """Build the task with the same rows, order and values as TableShift's export."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"there is no file {path}. {FILE_NAME} comes from {ORIGIN}")
    table = read_table(path).rename(columns=lambda name: name.replace("/", "2"))  # some copies write / for 2
    if missing := [name for name in (_LABEL_COLUMN, _DOMAIN_COLUMN, *_CATEGORICAL_COLUMNS) if name not in table]:
        raise ValueError(f"{path} must be FICO's {FILE_NAME}, but has no column {missing[0]}")
    if set(table[_LABEL_COLUMN]) != {"Good", "Bad"}:
        raise ValueError(
            f"{path}: {_LABEL_COLUMN} must be Good or Bad, got {table[_LABEL_COLUMN].unique().tolist()[:5]}"
        )

    in_target = table[_DOMAIN_COLUMN].to_numpy() > _MAX_SOURCE_ESTIMATE
    train, held_out = train_test_split(np.flatnonzero(~in_target), test_size=0.2, random_state=_SEED)
    validation, unshifted = train_test_split(held_out, test_size=0.5, random_state=_SEED)
    shifted, _ = train_test_split(np.flatnonzero(in_target), test_size=0.1, random_state=_SEED)

    numeric = table.drop(columns=[_LABEL_COLUMN, _DOMAIN_COLUMN, *_CATEGORICAL_COLUMNS])
    standardized = (numeric - numeric.iloc[train].mean()) / numeric.iloc[train].std(ddof=0)
    # Levels are in order of first appearance.
    levels = {
        f"{name}_{level}": table[name] == level for name in _CATEGORICAL_COLUMNS for level in table[name].unique()
    }
    x = pd.concat([standardized, pd.DataFrame(levels, dtype=np.int8)], axis=1)
    y = table[_LABEL_COLUMN] == "Good"
    return from_frames("heloc", ((x.iloc[rows], y.iloc[rows]) for rows in (train, validation, unshifted, shifted)))
