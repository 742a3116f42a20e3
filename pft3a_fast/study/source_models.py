"""Trains, caches and validates the source models."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from sklearn.ensemble import HistGradientBoostingClassifier
from torch import Tensor, nn

from pft3a_fast import backbones
from pft3a_fast.datasets import Task
from pft3a_fast.study.candidates import ClassifierModule
from pft3a_fast.utils.files import hash_tensors, read_tensors, write_tensors
from pft3a_fast.wrapper import compute_log_probabilities

type Trainer = Callable[[Task, int], Any]  # from a task and a seed to a torch module, or anything with predict_proba

TREES = "trees"
_FILE_KIND = "source model of a study"
_FILE_VERSION = 1
_MIN_CLASS_ROWS_FOR_EARLY_STOPPING = 10  # scikit-learn holds out a tenth of each class
_PROBE_ROW_COUNT = 64


class ValidatedModel(NamedTuple):
    module: nn.Module  # a copy, on the CPU
    probe_logits: Tensor  # on the first training rows


def get_backbone_name(backbone: str | Trainer) -> str:
    return str(getattr(backbone, "__name__", backbone))


def train_trees(task: Task, seed: int) -> HistGradientBoostingClassifier:
    x, y = task.train
    early_stopping = bool(y.bincount().min() >= _MIN_CLASS_ROWS_FOR_EARLY_STOPPING)
    trees = HistGradientBoostingClassifier(early_stopping=early_stopping, random_state=seed)
    return trees.fit(x.numpy(), y.numpy(), sample_weight=task.compute_sample_weight(task.train))


def load_or_train_network(
    task: Task, seed: int, *, backbone: str, epochs: int, device: str | None, cache_directory: Path
) -> nn.Module:
    options: dict[str, Any] = {"one_hot_groups": task.one_hot_groups} if backbone == "tab_transformer" else {}
    model = backbones.build(backbone, task.n_features, task.n_classes, seed=seed, **options)
    task_id = hash_tensors({}, task.name)[:12]  # the name may not be a valid file name
    path = cache_directory / f"{task_id}-{backbone}-{seed}.safetensors"
    if path.exists():
        model.load_state_dict(read_tensors(path, _FILE_KIND, _FILE_VERSION)[0])
        return model
    model.to(device)
    sample_weight = task.compute_sample_weight(task.train)
    validation = (*task.validation, task.compute_sample_weight(task.validation))
    backbones.train(model, *task.train, seed=seed, validation=validation, sample_weight=sample_weight, epochs=epochs)
    cache_directory.mkdir(exist_ok=True)
    write_tensors(path, model.state_dict(), _FILE_KIND, _FILE_VERSION, {"task": task.name})
    return model


@torch.no_grad()
def validate_model(name: str, model: Any, task: Task) -> ValidatedModel:
    """Raise ValueError unless `model` maps the features of `task` to its classes."""
    requirement = f"the model {name} must map the {task.n_features} features of {task.name} to {task.n_classes} classes"
    module = copy.deepcopy(model).cpu().eval() if isinstance(model, nn.Module) else ClassifierModule(model)
    try:
        logits = module(task.train.x[:_PROBE_ROW_COUNT].clone())
    except (RuntimeError, AssertionError, ValueError, AttributeError) as error:
        raise ValueError(f"{requirement}: {error}") from error
    if logits.ndim != 2 or compute_log_probabilities(logits).shape[1] != task.n_classes:
        raise ValueError(f"{requirement}, got logits of shape {list(logits.shape)}")
    return ValidatedModel(module, logits)
