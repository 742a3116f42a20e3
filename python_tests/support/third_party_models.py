"""Untrained models of other libraries, each with a call on random rows: 12 numeric and 4 categorical columns."""

import tempfile
import warnings
from functools import partial
from typing import Any, NamedTuple

import pandas as pd
import pytest
import torch
from torch import nn

NUMERIC_COUNT = 12
CARDINALITIES = (3, 5, 8, 4)
CLASS_COUNT = 3


class Case(NamedTuple):
    model: nn.Module
    build_arguments: Any  # (numbers, codes) -> the model's arguments


def sample_rows(row_count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    codes = [torch.randint(cardinality, (row_count,), generator=generator) for cardinality in CARDINALITIES]
    return torch.randn(row_count, NUMERIC_COUNT, generator=generator), torch.stack(codes, 1)


def sample_frame(row_count):
    numbers, codes = sample_rows(row_count)
    frame = pd.DataFrame(numbers.numpy()).add_prefix("x").join(pd.DataFrame(codes.numpy()).add_prefix("c"))
    return frame.assign(y=frame.index % CLASS_COUNT), list(frame)[:NUMERIC_COUNT], list(frame)[NUMERIC_COUNT:]


def select_numbers(numbers, codes):
    return (numbers,)


def build_rtdl(name, width, with_codes=True):
    package = pytest.importorskip("rtdl_revisiting_models")
    sizes = {"d_out": CLASS_COUNT, "n_blocks": 2, "d_block": width}
    if name == "MLP":
        return Case(package.MLP(d_in=NUMERIC_COUNT, **sizes, dropout=0.1), select_numbers)
    if name == "ResNet":
        model = package.ResNet(d_in=NUMERIC_COUNT, **sizes, d_hidden_multiplier=2.0, dropout1=0.1, dropout2=0.1)
        return Case(model, select_numbers)
    options = package.FTTransformer.get_default_kwargs(2) | sizes
    model = package.FTTransformer(
        n_cont_features=NUMERIC_COUNT, cat_cardinalities=list(CARDINALITIES) * with_codes, **options
    )
    return Case(model, lambda numbers, codes: (numbers, codes if with_codes else None))


def build_tab_transformer(name, width, return_attn=False):
    package = pytest.importorskip("tab_transformer_pytorch")
    options = {"mlp_act": nn.ReLU()} if name == "TabTransformer" else {}
    sizes = {"dim": width, "dim_out": CLASS_COUNT, "depth": 1, "heads": 2}
    model = getattr(package, name)(categories=CARDINALITIES, num_continuous=NUMERIC_COUNT, **sizes, **options)
    return Case(model, lambda numbers, codes: (codes, numbers, return_attn))


def build_tabm(width):
    sizes = {"d_out": CLASS_COUNT, "n_blocks": 2, "d_block": width, "k": 8}
    model = pytest.importorskip("tabm").TabM.make(
        n_num_features=NUMERIC_COUNT, cat_cardinalities=list(CARDINALITIES), **sizes
    )
    return Case(model, lambda numbers, codes: (numbers, codes))


def build_pytorch_tabular(name, width, targets=("y",)):
    with pytest.MonkeyPatch.context() as patch:  # version 1.2.0 imports this decorator, which torch 2.16 has removed
        patch.setattr(torch.jit, "script", lambda function: function, raising=False)
        package = pytest.importorskip("pytorch_tabular", reason="pytorch-tabular has no build for Python 3.15")
    transformer = {"input_embed_dim": width, "num_attn_blocks": 2, "num_heads": 2}
    sizes = {"CategoryEmbeddingModel": {"layers": f"{width}-{width}"}, "GANDALF": {"gflu_stages": 2}}
    frame, numbers, categories = sample_frame(99)
    with tempfile.TemporaryDirectory() as directory, pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)  # the trainer creates a directory in it
        trainer = package.TabularModel(
            data_config=package.config.DataConfig(list(targets), continuous_cols=numbers, categorical_cols=categories),
            model_config=getattr(package.models, f"{name}Config")(
                task="classification", **sizes.get(name, transformer)
            ),
            optimizer_config=package.config.OptimizerConfig(),
            trainer_config=package.config.TrainerConfig(accelerator="cpu"),
            verbose=False,
            suppress_lightning_logger=True,
        )
        model = trainer.prepare_model(trainer.prepare_dataloader(frame.assign(y2=frame.index % 2)))
    return Case(model, lambda numbers, codes: ({"continuous": numbers, "categorical": codes},))


def build_pytorch_frame(name, width):
    package = pytest.importorskip("torch_frame")
    import torch_frame.nn

    frame, numbers, categories = sample_frame(99)
    semantic_types = dict.fromkeys(numbers, package.numerical) | dict.fromkeys([*categories, "y"], package.categorical)
    dataset = package.data.Dataset(frame, semantic_types, target_col="y").materialize()
    names = dataset.tensor_frame.col_names_dict
    sizes = {
        "TabNet": {"split_feat_channels": width, "split_attn_channels": width, "gamma": 1.2},
        "TabTransformer": {
            "channels": width,
            "num_heads": 2,
            "encoder_pad_size": 2,
            "attn_dropout": 0,
            "ffn_dropout": 0,
        },
        "Trompt": {"channels": width, "num_prompts": 4},
    }.get(name, {"channels": width})
    model = getattr(torch_frame.nn, name)(
        out_channels=CLASS_COUNT, num_layers=2, col_stats=dataset.col_stats, col_names_dict=names, **sizes
    )
    return Case(
        model,
        lambda numbers, codes: (package.TensorFrame({package.numerical: numbers, package.categorical: codes}, names),),
    )


def build_skorch(is_binary, width):
    """The module of skorch's default classifier returns probabilities; that of its binary one, a logit [n]."""
    package = pytest.importorskip("skorch")
    from skorch.toy import make_binary_classifier, make_classifier

    sizes = {"input_units": NUMERIC_COUNT, "hidden_units": width, "num_hidden": 2}
    if is_binary:
        net = package.NeuralNetBinaryClassifier(make_binary_classifier(**sizes, output_units=1))
    else:
        net = package.NeuralNetClassifier(make_classifier(**sizes, output_units=CLASS_COUNT))
    return Case(net.initialize().module_, select_numbers)


BUILDERS = {
    **{f"rtdl {name}": partial(build_rtdl, name) for name in ("MLP", "ResNet", "FTTransformer")},
    "rtdl FTTransformer, no categories": partial(build_rtdl, "FTTransformer", with_codes=False),
    **{f"tab-transformer {name}": partial(build_tab_transformer, name) for name in ("TabTransformer", "FTTransformer")},
    "tab-transformer FTTransformer, return_attn": partial(build_tab_transformer, "FTTransformer", return_attn=True),
    "tabm TabM": build_tabm,
    **{
        f"pytorch-tabular {name}": partial(build_pytorch_tabular, name)
        for name in ("CategoryEmbeddingModel", "FTTransformer", "TabTransformer", "GANDALF")
    },
    **{
        f"pytorch-frame {name}": partial(build_pytorch_frame, name)
        for name in ("MLP", "ResNet", "FTTransformer", "TabTransformer", "TabNet", "Trompt")
    },
    "skorch NeuralNetClassifier": partial(build_skorch, False),
    "skorch NeuralNetBinaryClassifier": partial(build_skorch, True),
}


def build_case(name, width):
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return BUILDERS[name](width=width)
