"""Runs tasks x backbones x seeds x methods x streams, and skips the runs that are already stored."""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from torch import nn
from tqdm import tqdm

from pft3a_fast.datasets import Task
from pft3a_fast.shifts import StreamKind
from pft3a_fast.study.candidates import METHODS, Candidate
from pft3a_fast.study.config import Grid, Settings, require_choices, require_distinct_names
from pft3a_fast.study.evaluation import Evaluator, Record
from pft3a_fast.study.metrics import describe_task
from pft3a_fast.study.results import Results
from pft3a_fast.study.source_models import (
    TREES,
    Trainer,
    get_backbone_name,
    load_or_train_network,
    train_trees,
    validate_model,
)
from pft3a_fast.study.store import RunStore, open_store
from pft3a_fast.study.variants import Variant, plan_variants
from pft3a_fast.utils.files import PathLike, hash_tensors


def run_study(
    tasks: Sequence[Task],
    output_directory: PathLike,
    grid: Grid | None = None,
    settings: Settings | None = None,
    *,
    redo: Collection[str] = (),
    progress: bool = True,
) -> Results:
    """Make the runs of `grid` that `output_directory` lacks, and return all of the grid's runs.

    Stored runs of the methods in `redo` are deleted first.
    """
    grid = grid or Grid()
    settings = settings or Settings()
    candidates = METHODS | grid.candidates
    require_distinct_names("tasks", [task.name for task in tasks])
    require_choices("redo", redo, candidates)
    if settings.max_rows:
        tasks = [task.sample_rows(settings.max_rows) for task in tasks]
    variants = plan_variants(grid.parts, grid.candidates, grid.streams)
    trainers = _build_trainers(grid, settings, Path(output_directory, "models"))
    model_checksums = {name: _compute_model_checksum(name, model, tasks) for name, model in grid.models.items()}
    recorded_settings = dataclasses.asdict(settings) | {"release": _get_release()}

    with open_store(Path(output_directory)) as store:
        store.require_unchanged("the settings", recorded_settings)
        for name, checksum in model_checksums.items():
            store.require_unchanged(f"the model {name}", {"checksum": checksum})
        descriptions = [_load_or_describe_task(task, store) for task in tasks]
        for method in redo:  # before any run, so that an interruption leaves no old run among new ones
            store.delete_by_prefix(method)
        runs = []
        combinations = list(itertools.product(tasks, trainers, range(grid.seeds)))
        progress_bar = tqdm(combinations, unit="model", disable=not progress, smoothing=0.02)
        for task, backbone, seed in progress_bar:
            measures_memory = task is tasks[0] and seed == 0
            is_pretrained = backbone in grid.models
            evaluator = Evaluator(task, backbone, seed, trainers[backbone], settings, measures_memory, is_pretrained)
            for variant, streams in variants.items():
                progress_bar.set_postfix_str(f"{task.name} {backbone} seed {seed} {variant.name}", refresh=False)
                runs += _load_or_evaluate(evaluator, candidates[variant.method], variant, streams, store)
    if not runs:
        raise ValueError(
            f"none of the streams {', '.join(grid.streams)} applies to these tasks and models: chronological needs a "
            "task in time order, and growing and the rare streams need a backbone to train and enough rows"
        )
    return Results(recorded_settings, descriptions, runs)


def _build_trainers(grid: Grid, settings: Settings, cache_directory: Path) -> dict[str, Trainer]:
    trainers: dict[str, Trainer] = {name: lambda *_, trained=model: trained for name, model in grid.models.items()}
    train_network = functools.partial(
        load_or_train_network, epochs=settings.epochs, device=settings.device, cache_directory=cache_directory
    )
    for backbone in grid.backbones:
        if callable(backbone):
            trainers[get_backbone_name(backbone)] = backbone
        else:
            trainers[backbone] = (
                train_trees if backbone == TREES else functools.partial(train_network, backbone=backbone)
            )
    return trainers


def _load_or_evaluate(
    evaluator: Evaluator, candidate: Candidate, variant: Variant, streams: Sequence[StreamKind], store: RunStore
) -> list[Record]:
    key = [variant.method, variant.name, evaluator.task.name, evaluator.backbone, evaluator.seed]
    records = store.get_value(key) or {}  # by stream; None where the variant does not apply
    if missing_streams := [stream for stream in streams if stream not in records]:
        records |= evaluator.evaluate_variant(candidate, variant, missing_streams)
        store.set_value(key, records)
    tags = {"group": evaluator.task.group, "needs": candidate.needs}
    return [records[stream] | tags for stream in streams if records[stream]]


def _compute_model_checksum(name: str, model: Any, tasks: Sequence[Task]) -> str:
    """Validate `model` on every task, and hash its weights. A model that is no torch module is hashed by its output."""
    probe_logits = [validate_model(name, model, task).probe_logits for task in tasks]
    return hash_tensors(model.state_dict() if isinstance(model, nn.Module) else {"logits": probe_logits[0]})[:12]


def _load_or_describe_task(task: Task, store: RunStore) -> dict[str, Any]:
    tensors = {f"{name} {index}": tensor for name, split in task.splits.items() for index, tensor in enumerate(split)}
    store.require_unchanged(f"the task {task.name}", {"checksum": hash_tensors(tensors)[:12]})
    key = ["task", task.name]
    if store.get_value(key) is None:
        store.set_value(key, describe_task(task))
    return store.get_value(key)


def _get_release() -> str:
    try:
        return metadata.version("pft3a-fast")
    except metadata.PackageNotFoundError:
        return "source checkout"
