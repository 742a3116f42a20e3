"""Selects the predictor for a kind of model."""

from typing import Any

from torch import nn

from pft3a_fast.estimator.backbone_predictor import BackbonePredictor
from pft3a_fast.estimator.classifier_predictor import ClassifierPredictor
from pft3a_fast.estimator.module_predictor import ModulePredictor
from pft3a_fast.estimator.protocol import Predictor

# The keys are stored in pickles.
PREDICTOR_CLASSES: dict[str, type[Predictor[Any]]] = {
    "backbone": BackbonePredictor,
    "module": ModulePredictor,
    "classifier": ClassifierPredictor,
}


def select_wrapped_predictor_class(model: Any) -> type[ModulePredictor] | type[ClassifierPredictor]:
    return ModulePredictor if isinstance(model, nn.Module) else ClassifierPredictor


def select_predictor_class(model: Any) -> type[Predictor[Any]]:
    return BackbonePredictor if model is None else select_wrapped_predictor_class(model)


def get_predictor_kind(predictor: Predictor[Any]) -> str:
    return next(kind for kind, cls in PREDICTOR_CLASSES.items() if type(predictor) is cls)
