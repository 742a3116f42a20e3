"""TableShift's datasets, loaders and cached exports. TableShift itself is never imported."""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pft3a_fast.datasets.task import Split, Task
from pft3a_fast.utils.files import PathLike

SPLITS = ("train", "validation", "id_test", "ood_test")  # in the order of Task's fields
_SHARD_READERS = {".csv": pd.read_csv, ".parquet": pd.read_parquet, ".arrow": pd.read_feather}

type Loader = Iterable[Sequence[Tensor]]


def from_tableshift(dataset: Any) -> Task:
    """Convert the result of `tableshift.get_dataset`: an object with `name`, `splits` and `get_pandas`."""
    _require_domain_split(dataset.name, dataset.splits)
    return from_frames(dataset.name, (dataset.get_pandas(split)[:2] for split in SPLITS))


def from_loaders(name: str, train: Loader, validation: Loader, unshifted: Loader, shifted: Loader) -> Task:
    """Build a task from finite loaders whose batches start with rows and labels, like `get_dataloader`'s."""
    splits = []
    for loader in (train, validation, unshifted, shifted):
        batches = [batch[:2] for batch in loader]
        if not batches:
            raise ValueError(f"{name}: each loader must yield at least one batch, but one is empty")
        splits.append(Split.of(*(torch.cat(parts).numpy(force=True) for parts in zip(*batches, strict=True))))
    return Task(name, splits[0], splits[1], splits[2], splits[3])


def read_export(directory: PathLike) -> Task:
    """Read the directory that `to_sharded` wrote, which contains info.json. Its pickle is not opened."""
    directory = Path(directory).resolve()
    try:
        info = json.loads((directory / "info.json").read_bytes())
        _require_domain_split(directory.name, info["splits"])
        return from_frames(parse_export_name(directory), (_read_split(directory / split, info) for split in SPLITS))
    except (KeyError, json.JSONDecodeError) as error:
        raise ValueError(f"{directory} is not a complete TableShift export: {error!r}") from error


def parse_export_name(directory: Path) -> str:
    """Return TASK from a directory named TASKdomain_split_..., or TASKCOLUMNgt47.0 for a split at a threshold."""
    if re.search(r"gt-?[\d.]+$", directory.name):
        column = json.loads((directory / "info.json").read_bytes()).get("domain_label_colname")
        return directory.name.rpartition(f"{column}gt")[0] or directory.name
    return directory.name.partition("domain_split_")[0]


def from_frames(name: str, frames: Iterable[tuple[pd.DataFrame, pd.Series]]) -> Task:
    """Build a task from the encoded rows and labels of each of `SPLITS`."""
    splits: list[Split] = []
    for x, y in frames:
        if not splits:
            columns = x.columns
            groups = _infer_one_hot_groups(x)
        splits.append(Split.of(x[columns], y))
    return Task(name, splits[0], splits[1], splits[2], splits[3], groups)


def _require_domain_split(name: str, splits: Iterable[str]) -> None:
    if not set(SPLITS) <= set(splits):
        raise ValueError(f"{name} must have the splits {list(SPLITS)} of a domain shift, got {list(splits)}")


def _read_split(directory: Path, info: dict[str, Any]) -> tuple[pd.DataFrame, pd.Series]:
    shards_by_format = (sorted(directory.rglob(f"{directory.name}_*{suffix}")) for suffix in _SHARD_READERS)
    shards = next(filter(None, shards_by_format), None)
    if shards is None:
        raise FileNotFoundError(f"there are no shards under {directory}; export the task again")
    frame = pd.concat(_read_shard(shard, info) for shard in shards)
    expected_row_count = info[f"n_{directory.name}"]
    if len(frame) != expected_row_count:
        raise ValueError(
            f"{directory} must hold {expected_row_count} rows, as info.json says, got {len(frame)}; "
            "export the task again"
        )
    labels = frame.pop(info["target"])
    return frame, labels


def _read_shard(path: Path, info: dict[str, Any]) -> pd.DataFrame:
    try:
        frame = _SHARD_READERS[path.suffix](path)
        # info.json lists the features in arbitrary order; the models were trained in the header's order.
        return frame[[*sorted(info["feature_names"], key=frame.columns.get_loc), info["target"]]].astype("float32")
    except ValueError as error:
        raise ValueError(f"{path} must be a table of numbers: {error}") from error


def _infer_one_hot_groups(x: pd.DataFrame) -> list[list[int]]:
    """Return the runs of columns named COLUMN_level, of which at most one is 1 in any row and the others are 0.

    Both COLUMN and a level may contain underscores, so COLUMN is the longest prefix among those that cover most rows.
    """
    names = [str(name) for name in x.columns]
    groups = []
    start = 0
    while start < len(names):
        prefixes = [names[start][: match.end()] for match in re.finditer("_", names[start])]
        runs = [(0, start + 1), *(_match_one_hot_run(x, names, start, prefix) for prefix in reversed(prefixes))]
        _, end = max(runs, key=lambda run: run[0])
        if end > start + 1:
            groups.append(list(range(start, end)))
        start = end
    return groups


def _match_one_hot_run(x: pd.DataFrame, names: list[str], start: int, prefix: str) -> tuple[int, int]:
    """Return how many rows the one-hot columns from `start` with `prefix` cover, and the index after the last one."""
    is_covered = np.zeros(len(x), bool)
    end = start
    while end < len(names) and names[end].startswith(prefix):
        cells = x.iloc[:, end].to_numpy()
        is_exclusive = ((cells == 0) | ((cells == 1) & ~is_covered)).all()
        starts_next_group = is_covered.all() and "_" in names[end].removeprefix(prefix)
        if not is_exclusive or starts_next_group:
            break
        is_covered |= cells == 1
        end += 1
    return int(is_covered.sum()), end
