"""The architectures. Default sizes are TableShift's, except for the TabTransformer's depth and its head."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pft3a_fast.backbones.randomness import seed_generators


def build_mlp(
    n_features: int, n_classes: int, hidden: Sequence[int] = (256, 256), dropout: float = 0.0
) -> nn.Sequential:
    widths = [n_features, *hidden]
    layers: list[nn.Module] = []
    for input_width, output_width in itertools.pairwise(widths):
        layers += [nn.Linear(input_width, output_width), nn.ReLU()]
        if dropout:
            layers.append(nn.Dropout(dropout))
    return nn.Sequential(*layers, nn.Linear(widths[-1], n_classes))


class FTTransformer(nn.Module):
    """rtdl's FT-Transformer, with every column as a numeric token."""

    def __init__(
        self, n_features: int, n_classes: int, width: int = 64, depth: int = 1, heads: int = 8, dropout: float = 0.0
    ) -> None:
        import rtdl_revisiting_models

        super().__init__()
        self.network = rtdl_revisiting_models.FTTransformer(
            n_cont_features=n_features,
            cat_cardinalities=[],
            d_out=n_classes,
            n_blocks=depth,
            d_block=width,
            attention_n_heads=heads,
            attention_dropout=dropout,
            ffn_d_hidden_multiplier=1.0,
            ffn_dropout=dropout,
            residual_dropout=0.0,
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x, None)


class TabTransformer(nn.Module):
    """tab-transformer-pytorch's model. Each one-hot group of columns is a token, and numeric ones bypass attention."""

    number_columns: Tensor

    def __init__(
        self, n_features: int, groups: Sequence[Sequence[int]], head: nn.Module, width: int, depth: int, heads: int
    ) -> None:
        import tab_transformer_pytorch

        super().__init__()
        self.groups = [list(group) for group in groups]
        numeric_indices = sorted(set(range(n_features)).difference(*groups))
        self.register_buffer("number_columns", torch.tensor(numeric_indices, dtype=torch.long), persistent=False)
        self.network = tab_transformer_pytorch.TabTransformer(
            categories=tuple(len(group) + 1 for group in groups),
            num_continuous=len(numeric_indices),
            dim=width,
            depth=depth,
            heads=heads,
            mlp_hidden_mults=(),
            num_residual_streams=1,  # plain residuals, as published
        )
        self.network.mlp = head  # the package's head grows with the square of the number of columns

    def forward(self, x: Tensor) -> Tensor:
        # Level 0 stands for a row in which no column of the group is set.
        levels = torch.stack([F.pad(x[:, group], (1, 0), value=0.5).argmax(1) for group in self.groups], 1)
        return self.network(levels, x[:, self.number_columns])


def build_tab_transformer(
    n_features: int,
    n_classes: int,
    one_hot_groups: Sequence[Sequence[int]] = (),
    hidden: Sequence[int] = (128, 64),
    width: int = 32,
    depth: int = 2,
    heads: int = 1,
) -> nn.Module:
    """Build a TabTransformer. Without `one_hot_groups` it has no tokens, and reduces to a LayerNorm and an MLP."""
    columns = [column for group in one_hot_groups for column in group]
    if len(set(columns) & set(range(n_features))) != len(columns) or not all(map(len, one_hot_groups)):
        raise ValueError(f"one_hot_groups must be lists of distinct columns below {n_features}, got {one_hot_groups}")
    if len(one_hot_groups) == 1:  # the package fails on a single token, so a constant token is added
        one_hot_groups = [*one_hot_groups, []]
    head = build_mlp(n_features - len(columns) + width * len(one_hot_groups), n_classes, hidden)
    if not columns:
        return nn.Sequential(nn.LayerNorm(n_features), *head)
    return TabTransformer(n_features, one_hot_groups, head, width, depth, heads)


BACKBONES: dict[str, Callable[..., nn.Module]] = {
    "mlp": build_mlp,
    "tab_transformer": build_tab_transformer,
    "ft_transformer": FTTransformer,
}


def build(name: str, n_features: int, n_classes: int, *, seed: int = 0, **options: Any) -> nn.Module:
    """Build a model from rows [n, n_features] to logits [n, n_classes]; `n_classes=1` gives a single logit.

    `options` are those of the architecture, and are JSON-serializable. The global random state is unchanged.
    """
    if name not in BACKBONES:
        raise ValueError(f"the backbone must be one of {', '.join(BACKBONES)}, got {name!r}")
    if n_features < 1 or n_classes < 1:
        raise ValueError(f"n_features and n_classes must be at least 1, got {n_features} and {n_classes}")
    with seed_generators(seed):
        return BACKBONES[name](n_features, n_classes, **options)
