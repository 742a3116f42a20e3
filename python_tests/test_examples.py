"""The examples and the demo, run as a user runs them."""

import copy
import functools
import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from pft3a_fast import cli, demo

EXAMPLES = Path(__file__).parents[1] / "examples"
load_demo_cached = functools.cache(demo.load)


@pytest.fixture(autouse=True)
def cached_demo(monkeypatch):
    monkeypatch.setattr(demo, "load", lambda: copy.deepcopy(load_demo_cached()))


def run_example(name, capsys):
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return {label: float(value) for label, value in re.findall(r"^(.*): ([\d.]+)$", capsys.readouterr().out, re.M)}


def test_wrap_a_model_example_gains_accuracy(capsys):
    printed = run_example("wrap_a_model.py", capsys)
    assert printed["adapted accuracy"] > printed["unadapted accuracy"] + 0.2


@pytest.mark.slow
def test_pandas_pipeline_example_gains_accuracy(capsys):
    printed = run_example("pandas_pipeline.py", capsys)
    assert printed["label shift, adapted"] > printed["label shift, unadapted"] + 0.15
    assert printed["graduates, adapted"] > printed["graduates, unadapted"] + 0.015  # the cautious correction


def test_boosted_trees_example_gains_accuracy(capsys):
    printed = run_example("boosted_trees.py", capsys)
    for stream in ("label shift", "broken column"):
        assert printed[f"{stream}, adapted"] > printed[f"{stream}, unadapted"] + 0.04


def test_own_loop_example_reduces_loss(capsys):
    printed = run_example("own_loop.py", capsys)
    assert printed["loss at step 29"] < printed["loss at step 0"]
    assert printed["fused"] == pytest.approx(printed["from the single operators"], abs=2e-5)


def test_serving_loop_example_corrects_label_shift(capsys):
    printed = run_example("serving_loop.py", capsys)
    true, estimated = (
        printed[f"{kind} proportion of high earners in shifted traffic"] for kind in ("true", "estimated")
    )
    assert true > 0.6 and estimated == pytest.approx(true, abs=0.1)
    assert printed["adapted accuracy on late labels"] > printed["unadapted accuracy on late labels"] + 0.1
    assert printed["minimum gain, with 95% confidence"] > 0


def test_demo_prints_expected_table(capsys):
    cli.main(["demo"])
    output = capsys.readouterr().out
    accuracies = torch.tensor([float(cell) for cell in re.findall(r"\d\d\.\d", output)])
    # The columns are no shift, label shift, wrong unit and graduates.
    unadapted, with_labels, with_rows, source_free, paper = accuracies.view(5, 4)
    for adapted, min_graduate_gain in ((with_labels, 1.5), (with_rows, 3)):
        assert (adapted - unadapted > torch.tensor([-0.1, 20, 3, min_graduate_gain])).all()
        assert adapted[2] > unadapted[0] - 0.5
    assert (source_free - unadapted > torch.tensor([-0.1, 20, -0.1, 3])).all()
    assert paper[3] > unadapted[3] + 4
    assert re.search("none +label shift +broken columns +other", output)
    assert "native" in output


@pytest.mark.slow
def test_info_imports_no_optional_package():
    code = "import sys, pft3a_fast.cli; pft3a_fast.cli.main(['info']); print(*sys.modules, file=sys.stderr)"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    build_info = json.loads(result.stdout)
    assert build_info["cuda"] is (build_info["cuda_off_reason"] is None)
    assert not {"pandas", "sklearn", "matplotlib", "pyarrow", "safetensors"} & set(result.stderr.split())
