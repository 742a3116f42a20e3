import json

import numpy as np
import pytest
import torch

from pft3a_fast.backbones import build, load_published, train

MODELS = [
    ("mlp", {"hidden": [32], "dropout": 0.1}),
    ("ft_transformer", {"width": 16}),
    ("tab_transformer", {}),
    ("tab_transformer", {"one_hot_groups": [[3, 4, 5]], "depth": 1}),
    ("tab_transformer", {"one_hot_groups": [[3, 4], [5]], "depth": 1}),
]


def make_examples(row_count=600):
    """Return rows whose class depends on a numeric and a categorical column."""
    level = torch.randint(3, (row_count,))
    x = torch.cat([torch.randn(row_count, 3), torch.eye(3)[level]], 1)
    return x, (x[:, 0] > x[:, 1]).long() + (level == 2)


@pytest.mark.parametrize(("name", "options"), MODELS)
@pytest.mark.slow
def test_trained_backbone_round_trips_through_json_options(name, options):
    x, y = make_examples()
    model = build(name, 6, 3, **options)
    train(model, x, y, epochs=12, batch_size=64, lr=1e-2)
    rebuilt = build(name, 6, 3, seed=1, **json.loads(json.dumps(options))).eval()
    rebuilt.load_state_dict(model.state_dict())
    x, y = make_examples()
    assert (model(x).argmax(1) == y).float().mean() > 0.9
    assert torch.equal(rebuilt(x), model(x))


def train_with_dropout(x, y, seed):
    model = build("mlp", 6, 3, hidden=[8], dropout=0.5)
    with torch.inference_mode():
        train(model, x.numpy(), y.numpy(), seed=seed, epochs=2)
    return model


def test_train_depends_only_on_seed():
    x, y = make_examples()
    first, repeated, other = (train_with_dropout(x, y, seed)(x) for seed in (0, 0, 1))
    assert torch.equal(first, repeated)
    assert not torch.equal(first, other)


def test_train_preserves_global_random_state():
    x, y = make_examples()
    expected = torch.get_rng_state()
    train_with_dropout(x, y, seed=1)
    assert torch.equal(torch.get_rng_state(), expected)


def test_early_stopping_restores_best_epoch():
    x = torch.randn(200, 6)
    y = torch.randint(2, (200,))
    model = build("mlp", 6, 1)
    losses, best_epoch = train(model, x[:100], y[:100], validation=(x[100:], y[100:]), early_stopping_epochs=3)
    assert len(losses) == best_epoch + 4
    assert losses[best_epoch] == min(losses)
    final_loss = torch.nn.functional.binary_cross_entropy_with_logits(model(x[100:])[:, 0], y[100:].float())
    assert final_loss.item() == pytest.approx(losses[best_epoch], rel=1e-5)


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (np.zeros((2, 6)), [0, 3], "from 0 to 2, got 3"),
        (np.zeros((2, 6)), [0, 0.5], "got 0.5"),
        (np.zeros((2, 6)), [0], r"got \[2, 6\] and \[1\]"),
        (np.full((2, 6), np.nan), [0, 1], "2 of its rows"),
    ],
)
def test_train_rejects_invalid_examples(x, y, message):
    with pytest.raises(ValueError, match=message):
        train(build("mlp", 6, 3), x, y)


def test_build_rejects_unknown_backbone():
    with pytest.raises(ValueError, match="one of mlp"):
        build("resnet", 6, 2)


def test_build_rejects_overlapping_one_hot_groups():
    with pytest.raises(ValueError, match="distinct columns below 6"):
        build("tab_transformer", 6, 2, one_hot_groups=[[4, 5], [5]])


def test_load_published_names_origin_of_missing_file(tmp_path):
    with pytest.raises(FileNotFoundError, match="WNJXYK/FTTA"):
        load_published(tmp_path / "weights.npz")


def test_load_published_reads_rtdl_names(tmp_path):
    model = build("mlp", 6, 1, hidden=[5, 4])
    layers = ["blocks.0.linear", "blocks.1.linear", "head"]
    names = [f"{layer}.{kind}" for layer in layers for kind in ("weight", "bias")]
    weights = dict(zip(names, model.parameters(), strict=True))
    path = tmp_path / "checkpoint.pt"
    x = torch.randn(8, 6)
    for content in (weights, (weights, torch.optim.AdamW(model.parameters()).state_dict())):
        torch.save(content, path)
        assert torch.equal(load_published(path)(x), model(x))


def test_load_published_rejects_truncated_file(tmp_path):
    path = tmp_path / "checkpoint.pt"
    torch.save(build("mlp", 6, 1).state_dict(), path)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(ValueError, match="damaged"):
        load_published(path)
