"""Small classifiers of three classes, each with an unusual input, layer or packaging, and a call on rows [n, 6]."""

import collections
import dataclasses
import threading
import types
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from support import toy
from torch import nn
from torch.nn.utils import rnn


class Case(NamedTuple):
    model: nn.Module
    build_arguments: Any = lambda x: (x,)
    is_separable: bool = True
    non_trainable_reason: str = ""  # part of the reason why its weights cannot adapt


class CustomModel(nn.Module):
    """`encode(self, *arguments)` returns features [n, 6], and `classify(self, features)` the scores."""

    def __init__(self, encode=lambda self, x: x, classify=lambda self, z: self.net(z), **attributes):
        super().__init__()
        self.net = toy.build_model(3)
        self.encode = encode
        self.classify = classify
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *arguments):
        return self.classify(self, self.encode(self, *arguments))


def compute_lengths(x):
    """Return lengths from 1 to 3, the same for a row in any batch."""
    return (x[:, 0].abs() * 1000).long() % 3 + 1


def build_sequences(x):
    return [row.view(3, 2)[:size] for row, size in zip(x, compute_lengths(x), strict=True)]


def build_bags(x, include_last_offset=False):
    offsets = F.pad(compute_lengths(x).cumsum(0), (1, 0))
    return compute_lengths(x).repeat_interleave(compute_lengths(x)), offsets if include_last_offset else offsets[:-1]


def sort_by_length(x):
    x = x[compute_lengths(x).argsort(descending=True, stable=True)]
    return x.view(-1, 3, 2), compute_lengths(x)


def aggregate_neighbors(self, x, edges):
    return x.index_add(0, edges[0], 0.1 * x[edges[1]])


def classify_with_state(self, z):
    hidden = self.net[:2](z)
    self.state = 0.5 * self.state + hidden.mean()
    return self.net[2](hidden) + 0 * self.state


def apply_cached_mask(self, x):
    if self.mask is None or len(self.mask) < len(x):
        self.mask = torch.ones(len(x), 1)
    return x * self.mask[: len(x)]


def route_to_expert(self, z):
    logits = self.net(z).clone()
    is_routed = z[:, 0] > -1
    logits[is_routed] = self.expert(z[is_routed])
    return logits


def build_with_stored_activations():
    model = CustomModel()
    hidden = model.net[0](torch.randn(4, 6))
    model.cache = {"hidden": [hidden]}
    model.metadata = types.SimpleNamespace(last=hidden * 2)
    model.register_buffer("mean", hidden.mean(0))
    return model


def build_with_feature_hook():
    model = CustomModel(classify=lambda self, z: (self.net[0](z), self.net[1:](self.hidden))[1])
    model.net[0].register_forward_hook(lambda *call: setattr(model, "hidden", call[2]))
    return model


def build_with_patched_forward():
    model = toy.build_model(3)
    forward = model.forward
    model.forward = lambda x: forward(x)
    return model


class ReadOnlyMapping(Mapping):
    """Cannot be rebuilt from its items."""

    def __init__(self, key, value):
        self.items_ = {key: value}

    def __getitem__(self, key):
        return self.items_[key]

    def __iter__(self):
        return iter(self.items_)

    def __len__(self):
        return 1


class ScaledDict(collections.UserDict):
    def __init__(self, items=None, scale=1):
        super().__init__(items)
        self.scale = scale


class AttributeDict(dict):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.__dict__ = self


@dataclasses.dataclass
class HalvingDataclass:
    x: torch.Tensor

    def __post_init__(self):
        self.x = self.x / 2


class OpaqueObject:
    def __init__(self, x):
        self.x = x


def build_transformer():
    layer = nn.TransformerEncoderLayer(6, 2, 8, 0.0, batch_first=True)

    def encode(self, x, mask):
        return self.encoder(x[:, None] * torch.arange(1.0, 4)[:, None], src_key_padding_mask=mask)[:, 0]

    return CustomModel(encode, encoder=nn.TransformerEncoder(layer, 1))


def build_convolutional(convolution, positions, *final_layers):
    return nn.Sequential(
        *toy.build_model(3)[:2], nn.Unflatten(1, (16, *positions)), convolution(16, 3, 1), *final_layers
    )


def export_model(model):
    dynamic_shapes = ({0: torch.export.Dim("n")},)
    return torch.export.export(model, (torch.randn(5, 6),), dynamic_shapes=dynamic_shapes).module()


def quantize_statically(model):
    quantization = torch.ao.quantization
    model = nn.Sequential(quantization.QuantStub(), *model, quantization.DeQuantStub()).eval()
    model.qconfig = quantization.default_qconfig
    quantization.prepare(model, inplace=True)(3 * torch.randn(99, 6))
    return quantization.convert(model)


def double_in_place(self, holder):
    holder.x = 2 * holder.x
    return holder.x


def read_item(self, batch):
    return batch["x"]


def read_attribute(self, batch):
    return batch.x


INPUT_CASES = {
    "UserDict": lambda: Case(CustomModel(read_item), lambda x: (collections.UserDict(x=x),)),
    "mapping proxy": lambda: Case(CustomModel(read_item), lambda x: (types.MappingProxyType({"x": x}),)),
    "custom mapping": lambda: Case(CustomModel(read_item), lambda x: (ReadOnlyMapping("x", x),), False),
    "defaultdict": lambda: Case(
        CustomModel(lambda _, d: d["x"] + d["absent"]), lambda x: (collections.defaultdict(float, x=x),)
    ),
    "mapping with a setting": lambda: Case(
        CustomModel(lambda _, d: d["x"] * d.scale), lambda x: (ScaledDict({"x": x}, 2),)
    ),
    "dict of attributes": lambda: Case(CustomModel(read_attribute), lambda x: (AttributeDict(x=x),)),
    "namespace": lambda: Case(CustomModel(read_attribute), lambda x: (types.SimpleNamespace(x=x),)),
    "dataclass": lambda: Case(CustomModel(read_attribute), lambda x: (HalvingDataclass(2 * x),)),
    "object": lambda: Case(CustomModel(read_attribute), lambda x: (OpaqueObject(x),), False),
    "mutated object": lambda: Case(CustomModel(double_in_place), lambda x: (OpaqueObject(x),), False),
    "numpy": lambda: Case(CustomModel(lambda _, x: torch.from_numpy(x)), lambda x: (x.numpy(),), False),
    "lists": lambda: Case(CustomModel(lambda _, x: torch.tensor(x)), lambda x: (x.tolist(),), False),
    "one vector per column": lambda: Case(CustomModel(lambda _, xs: torch.stack(xs, 1)), lambda x: (x.unbind(1),)),
    "one tensor per row": lambda: Case(CustomModel(lambda _, xs: torch.stack(xs)), lambda x: (list(x),), False),
    "sparse": lambda: Case(CustomModel(lambda _, x: x @ torch.eye(6)), lambda x: (x.to_sparse(),), False),
    "rows second": lambda: Case(CustomModel(lambda _, x: x.mean(0)), lambda x: (torch.stack([x, x]),), False),
    "row count": lambda: Case(CustomModel(lambda _, x, n: x.view(n, 6)), lambda x: (x, len(x)), False),
    "shared matrix first": lambda: Case(CustomModel(lambda _, w, x: x @ w), lambda x: (torch.eye(6), x), False),
    "shared vector": lambda: Case(CustomModel(lambda _, x, w: x * w), lambda x: (x, torch.ones(6)), False),
    "shared row": lambda: Case(CustomModel(lambda _, x, w: x * w), lambda x: (x, torch.ones(1, 6)), False),
    "edges": lambda: Case(CustomModel(aggregate_neighbors), lambda x: (x, torch.arange(len(x)).expand(2, -1)), False),
    "bags": lambda: Case(
        CustomModel(lambda self, x, *bag: x + self.bag(*bag), bag=nn.EmbeddingBag(4, 6)),
        lambda x: (x, *build_bags(x)),
        False,
    ),
    "bags alone": lambda: Case(
        CustomModel(lambda self, *bag: self.bag(*bag), bag=nn.EmbeddingBag(4, 6, include_last_offset=True)),
        lambda x: build_bags(x, include_last_offset=True),
        False,
    ),
    "packed": lambda: Case(
        CustomModel(lambda self, x: self.cell(x)[1][0], cell=nn.GRU(2, 6)),
        lambda x: (rnn.pack_sequence(build_sequences(x), enforce_sorted=False),),
        False,
    ),
    "sorted lengths": lambda: Case(
        CustomModel(lambda self, x, n: self.cell(rnn.pack_padded_sequence(x, n, True))[1][0], cell=nn.GRU(2, 6)),
        sort_by_length,
        False,
    ),
    "nested": lambda: Case(
        CustomModel(lambda _, x: x.to_padded_tensor(0.0, (x.size(0), 3, 2)).flatten(1)),
        lambda x: (torch.nested.nested_tensor(build_sequences(x), layout=torch.jagged),),
        False,
    ),
    "changing width": lambda: Case(
        CustomModel(lambda self, x, codes: x + self.items(codes).sum(1), items=nn.Embedding(4, 6, padding_idx=0)),
        lambda x: (x, F.pad(compute_lengths(x)[:, None], (0, len(x) % 5))),
        False,
    ),
    "padding mask": lambda: Case(build_transformer(), lambda x: (x, torch.arange(3) >= compute_lengths(x)[:, None])),
    "mutated tensor": lambda: Case(CustomModel(lambda _, x: x.mul_(2))),
}

LAYER_CASES = {
    "stored activations": lambda: Case(build_with_stored_activations()),
    "features from a hook": lambda: Case(build_with_feature_hook()),
    "patched forward": lambda: Case(build_with_patched_forward()),
    "lock": lambda: Case(CustomModel(lock=threading.Lock())),
    "cached mask": lambda: Case(CustomModel(apply_cached_mask, mask=None)),
    "interacting rows": lambda: Case(CustomModel(lambda _, x: x + 9 * (len(x) > 99)), is_separable=False),
    "exported body": lambda: Case(CustomModel(lambda self, x: self.body(x), body=export_model(nn.Linear(6, 6)))),
    "conv1d": lambda: Case(build_convolutional(nn.Conv1d, [1], nn.Flatten())),
    "conv2d": lambda: Case(build_convolutional(nn.Conv2d, [1, 1], nn.Flatten())),
    "masked class": lambda: Case(CustomModel(classify=lambda self, z: self.net(z) + torch.tensor([0, -torch.inf, 0]))),
    "routed expert": lambda: Case(CustomModel(classify=route_to_expert, expert=nn.Linear(6, 3))),
    "fx": lambda: Case(torch.fx.symbolic_trace(toy.build_model(3))),
}

NON_TRAINABLE_CASES = {
    "exported": lambda: Case(export_model(toy.build_model(3)), non_trainable_reason="exported"),
    "dynamically quantized": lambda: Case(
        torch.ao.quantization.quantize_dynamic(toy.build_model(3)), non_trainable_reason="quantized"
    ),
    "statically quantized": lambda: Case(quantize_statically(toy.build_model(3)), non_trainable_reason="quantized"),
    ".forward": lambda: Case(
        CustomModel(classify=lambda self, z: self.net[2].forward(self.net[:2](z))), non_trainable_reason="head="
    ),
    "no layer": lambda: Case(CustomModel(classify=lambda _, z: z[:, :3] - z[:, 3:]), non_trainable_reason="head="),
    "no_grad": lambda: Case(
        CustomModel(classify=torch.no_grad()(lambda self, z: self.net(z))), non_trainable_reason="differentiated"
    ),
    "through numpy": lambda: Case(
        CustomModel(classify=lambda self, z: torch.from_numpy(self.net(z).detach().numpy())),
        non_trainable_reason="differentiated",
    ),
    "in place after use": lambda: Case(
        CustomModel(classify=lambda self, z: self.net[2](self.net[0](z).sigmoid().mul_(2))),
        non_trainable_reason="differentiated",
    ),
    "carried state": lambda: Case(
        CustomModel(classify=classify_with_state, state=0), non_trainable_reason="differentiated"
    ),
}

BUILDERS = INPUT_CASES | LAYER_CASES | NON_TRAINABLE_CASES


def build_case(name):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch deprecates its eager quantization
        case = BUILDERS[name]()
    for module in case.model.modules():
        module.training = False
    return case
