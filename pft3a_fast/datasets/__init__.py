"""Tasks for the study: public tables, TableShift, FICO's HELOC file, or any source and target pair of tables."""

from pft3a_fast.datasets.heloc import read_heloc
from pft3a_fast.datasets.pairs import from_tables
from pft3a_fast.datasets.public import HELD_OUT_TASKS, PUBLIC_TASKS, list_public_tasks
from pft3a_fast.datasets.tableshift import from_loaders, from_tableshift, read_export
from pft3a_fast.datasets.task import Split, Task
from pft3a_fast.datasets.task_lookup import PAPER_TASKS, find_task

__all__ = [
    "HELD_OUT_TASKS",
    "PAPER_TASKS",
    "PUBLIC_TASKS",
    "Split",
    "Task",
    "find_task",
    "from_loaders",
    "from_tables",
    "from_tableshift",
    "list_public_tasks",
    "read_export",
    "read_heloc",
]
