"""The stage tests' calls are sensitive to every constant: a reference with another value disagrees with the kernels."""

import functools
import inspect
import math
import random
import re

import pytest
import torch
from support.stage_calls import RandomStream, find_mismatch, record_call, record_shape_calls, record_step

from pft3a_fast.correction import CorrectionConfig, create_corrector
from pft3a_fast.correction.fields import constants
from pft3a_fast.reference import correction as reference

pytestmark = pytest.mark.slow

# The stages that read each reference module's constants.
STAGES_BY_MODULE = {
    "statistics": ["accumulate_statistics"],
    "window": [constants.UPDATE_WINDOW, "apply_correction"],
    "mixture": [constants.ESTIMATE_SHIFT],
    "matching_fit": [constants.ESTIMATE_SHIFT],
    "matching": [constants.ESTIMATE_SHIFT],
    "fallback": [constants.COMPUTE_FALLBACK],
    "verdict": [constants.CLASSIFY_SHIFT],
    "offsets": [constants.CHOOSE_CORRECTION],
    "step": [
        constants.ESTIMATE_SHIFT,
        constants.COMPUTE_FALLBACK,
        constants.CLASSIFY_SHIFT,
        constants.ESTIMATE_ACCURACY,
    ],
}
UNMUTATED_NAMES = {"TINY", "HASH_BUCKETS", "UNKNOWN", "NONE", "LABEL_SHIFT", "BROKEN_COLUMNS", "OTHER"}
MUTATIONS = [
    (module_name, name)
    for module_name in STAGES_BY_MODULE
    for name in sorted({*re.findall(r"constants\.([A-Z_]+)", inspect.getsource(getattr(reference, module_name)))})
    if name not in UNMUTATED_NAMES
]


def perturb_call(call, generator):
    """Repeat a stage's call with random values in some fields, which reaches thresholds that streams miss."""
    arguments = call.arguments | {
        name: call.arguments[name].copy_to("cpu") for name in ("source", "state", "statistics")
    }
    state = arguments["state"]
    for name in ("window_rows", "sampling_noise", "label_noise", "significance_ratio"):
        state.views[name].mul_(10 ** generator.uniform(-1, 1))
    state.set_fields({"steps": 20, "reversal_step": generator.randrange(5, 20)})
    state.baseline_rows.copy_(generator.uniform(3000, 4200) * (state.baseline_rows > 0))
    if call.stage == constants.COMPUTE_FALLBACK:
        state.significance_ratio.fill_(0.97)
    state.cell_fractions.mul_(generator.choice([1, 1, 0.025]))
    state.mean[0] = generator.choice([0, generator.uniform(1.5, 2.5), 3])
    state.mean_square[-state.sizes.class_count :] *= generator.choice([0, 1, 1])
    state.mean_square[0] = state.mean[0] ** 2 + generator.choice([0, 0.5, generator.uniform(14, 40)])
    state.baseline_variance[:1] *= generator.uniform(0.2, 3)
    arguments["source"].calibration_scale.mul_(generator.choice([1, 0.2]))
    arguments["statistics"].shift_sums[0] += generator.choice([0, 9]) * arguments["statistics"].row_count
    return record_call(call.kernel_name, call.results, **arguments)


def record_matching_calls(generator):
    """Steps of moment matching on a label shift in a few Gaussian columns, of which the tests are barely sure."""
    column_count = generator.randrange(2, 10)
    prior = generator.uniform(0.02, 0.4)
    distance = generator.uniform(0.3, 1.2)
    labels = torch.rand(4096, 1) < prior + generator.uniform(0.02, 0.4)
    cells = torch.randn(4096, column_count) + distance * labels
    logits = distance * (cells - distance / 2).sum(1, keepdim=True)  # with balanced class weights
    columns = (cells - distance * prior) / (1 + distance**2 * prior * (1 - prior)) ** 0.5
    corrector = create_corrector(CorrectionConfig.resolve(), 2, column_count, torch.device("cpu"), None)
    logits += generator.choice([0, 1]) * math.log(prior / (1 - prior))
    calls = [call for _ in range(4) for call in record_step(corrector, columns, logits)]  # the fit converges
    arguments = {"source": corrector.source, "state": corrector.state, "row_count": None, "is_counted": True}
    for batch in [logits[:230] - 5, *(logits - 0.05 * index for index in range(12))]:  # these lack some of the shift
        calls.append(record_call("apply_correction", ["output"], **arguments, logits=batch, output=batch.clone()))
    return calls


@functools.cache
def list_calls():
    generator = random.Random(0)
    calls = [call for seed in range(70) for call in RandomStream(seed, "cpu").record_calls()]
    calls += record_shape_calls("cpu", 1200, 20, 32, False) + record_shape_calls("cpu", 1200, 5, 70, True)
    calls = [call for _ in range(60) for call in record_matching_calls(generator)] + calls
    return [perturb_call(call, generator) for call in calls if call.kernel_name == "update_correction"] + calls


def test_unmutated_reference_matches_kernels():
    assert not [mismatch for call in list_calls() if (mismatch := find_mismatch(call))]


@pytest.mark.parametrize(("module_name", "name"), MUTATIONS)
def test_mutated_constant_is_detected(monkeypatch, module_name, name):
    calls = [call for call in list_calls() if call.stage in STAGES_BY_MODULE[module_name]]
    value = getattr(constants, name)
    mutated = type(constants)(**vars(constants) | {name: type(value)(0.8 * value)})
    monkeypatch.setattr(getattr(reference, module_name), "constants", mutated)
    assert any(map(find_mismatch, calls))
