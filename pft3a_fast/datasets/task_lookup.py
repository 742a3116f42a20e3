"""Finds a task from its name or its path."""

from pathlib import Path
from typing import Any

import pandas as pd

from pft3a_fast.datasets import heloc
from pft3a_fast.datasets.pairs import from_tables
from pft3a_fast.datasets.public import PUBLIC_TASKS, load_public_task
from pft3a_fast.datasets.tableshift import parse_export_name, read_export
from pft3a_fast.datasets.task import Task
from pft3a_fast.demo import read_adult
from pft3a_fast.utils.files import PathLike

# The paper's tasks under TableShift's names, and where their raw data come from.
PAPER_TASKS = {
    "heloc": heloc.ORIGIN,
    "anes": "the American National Election Studies, after registering: https://electionstudies.org",
    "assistments": "Kaggle: https://www.kaggle.com/datasets/nicolaswattiez/skillbuilder-data-2009-2010",
    "brfss_blood_pressure": "the CDC: https://www.cdc.gov/brfss",
    "acspubcov": "the American Community Survey: https://www.census.gov/programs-surveys/acs",
}


def find_task(task: PathLike, data: PathLike = ".", **table_options: Any) -> Task:
    """Load `task`, which is one of

    - "adult", which comes with the package, or one of `PUBLIC_TASKS`;
    - a TableShift name, whose export is in the cache directory `data` (for "heloc", FICO's file there suffices);
    - the path of an export, of FICO's file, or of a directory that holds the tables source.* and target.*, which go to
      `from_tables` with `table_options`.
    """
    path = Path(task)
    data = Path(data)
    if task == "adult":
        columns, is_graduate = read_adult()
        table = pd.DataFrame(columns)
        return from_tables(table[~is_graduate], table[is_graduate], "income", "adult")
    if task in PUBLIC_TASKS and not path.exists():
        return load_public_task(str(task))
    if exports := [directory for directory in _list_exports(data) if parse_export_name(directory) == task]:
        return read_export(_require_single_path(exports))
    if task == "heloc" and (data / heloc.FILE_NAME).is_file():
        return heloc.read_heloc(data / heloc.FILE_NAME)
    if path.is_file() or path.name == heloc.FILE_NAME:
        return heloc.read_heloc(path)
    if (path / "info.json").is_file():
        return read_export(path)
    if (sources := sorted(path.glob("source.*"))) and (targets := sorted(path.glob("target.*"))):
        return from_tables(
            _require_single_path(sources), _require_single_path(targets), name=path.resolve().name, **table_options
        )
    if exports := _list_exports(path):
        return read_export(_require_single_path(exports))
    if isinstance(task, str) and task in PAPER_TASKS:
        raw_file = f", or its {heloc.FILE_NAME}" if task == "heloc" else ""
        raise FileNotFoundError(
            f"{data.resolve()} holds no TableShift export of {task}{raw_file}.\n"
            f"The data come from {PAPER_TASKS[task]}\n"
            "To export them, run in a checkout of https://github.com/mlfoundations/tableshift\n"
            f"    python scripts/cache_task.py --experiment {task} --cache_dir DIRECTORY\n"
            "and pass --data DIRECTORY"
        )
    raise FileNotFoundError(
        f"a task must be adult, public, one that --list prints, {', '.join(PAPER_TASKS)}, a TableShift export, "
        f"FICO's file, or a directory with the tables source.* and target.*, got {str(task)!r}"
    )


def _list_exports(cache: Path) -> list[Path]:
    return sorted(info.parent for info in cache.glob("*/info.json"))


def _require_single_path(paths: list[Path]) -> Path:
    if len(paths) > 1:
        raise ValueError(f"{paths[0].parent} holds {', '.join(path.name for path in paths)}; pass or keep only one")
    return paths[0]
