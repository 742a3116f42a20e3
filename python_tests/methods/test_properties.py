"""Properties that each peer method has by its definition, in float64."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from pft3a_fast.methods import BBSE, EATA, EM, FTAT, LAME, ODS, SAR, TENT, AdapTable, CoTTA, DivideByPrior
from pft3a_fast.methods.base import ScoredBatch
from pft3a_fast.methods.gradient_based.ods import compute_weighted_entropy
from pft3a_fast.methods.gradient_free.lame import LaplacianSmoother
from pft3a_fast.methods.gradient_free.priors import run_em_iteration

SOURCE_PRIOR = [0.5, 0.3, 0.2]


@pytest.fixture
def model():
    layers = nn.Sequential(nn.Linear(4, 12), nn.LayerNorm(12), nn.Tanh(), nn.Linear(12, 2)).double()
    with torch.no_grad():
        layers[-1].weight *= 6
    return layers


@pytest.fixture
def x():
    return torch.randn(64, 4, dtype=torch.float64)


def build_identity_model(class_count):
    """Return a model whose inputs are its logits."""
    layer = nn.Linear(class_count, class_count, bias=False).double()
    nn.init.eye_(layer.weight)
    return nn.Sequential(layer)


def compute_entropy(logits):
    return torch.distributions.Categorical(logits=logits).entropy()


def flatten_weights(weights):
    return torch.cat([weight.detach().flatten() for weight in weights])


def measure_distance(weights, other_weights):
    return (flatten_weights(weights) - flatten_weights(other_weights)).norm().item()


def has_source_weights(method):
    return measure_distance(method.weights, method.source_weights) == 0


def score_rows(method, x):
    batch = method.network.parse_call((x,), {})
    return ScoredBatch.from_result(batch, method.network(batch))


def sample_gaussian_stream(prior, row_count):
    """Return exact logits for `SOURCE_PRIOR`, and labels that are drawn from `prior`."""
    labels = torch.multinomial(torch.tensor(prior), row_count, replacement=True)
    points = 2 * torch.eye(3)[labels] + torch.randn(row_count, 3)
    return (2 * points + torch.tensor(SOURCE_PRIOR).log()).double(), labels


def test_tent_predicts_before_its_step(model, x):
    assert torch.equal(TENT(model)(x), model(x))


def test_tent_lowers_entropy(model, x):
    tent = TENT(model)
    tent(x)
    assert compute_entropy(tent(x)).mean() < compute_entropy(model(x)).mean()


def test_tent_updates_only_norm_layers(model, x):
    tent = TENT(model)
    tent(x)
    weights = tent.network.model.named_parameters()
    changed_names = [name for name, weight in weights if not torch.equal(weight, model.get_parameter(name))]
    assert changed_names == ["1.weight", "1.bias"]
    assert tent.diagnostics() == {"parameters": "norm", "steps": 1}


def test_tent_selects_all_parameters_without_norm_layer():
    assert TENT(build_identity_model(2)).diagnostics()["parameters"] == "all"


def test_tent_uses_batch_statistics(x):
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 2)).double()
    assert_close(TENT(model)(x + 5), model.train()(x))


def test_score_batch_substitutes_shared_and_tied_weights(x):
    shared = nn.Linear(4, 4)
    tied = nn.Linear(4, 4)
    tied.weight = shared.weight
    model = nn.Sequential(shared, shared, tied, nn.Linear(4, 2)).double()
    tent = TENT(model)
    tent(x)
    adapted_weights = flatten_weights(tent.weights)
    assert_close(tent._score_batch(tent.network.parse_call((x,), {}), tent.source_weights).logits, model(x))
    assert torch.equal(flatten_weights(tent.weights), adapted_weights)


def test_eata_skips_step_without_reliable_rows(model, x):
    eata = EATA(model, x, margin=0)
    eata(x)
    assert has_source_weights(eata)
    assert eata._running_mean is None
    assert not eata._optimizer.state


def test_eata_penalty_vanishes_at_source_weights(model, x):
    eata = EATA(model, x)
    assert eata.compute_penalty() == 0
    assert not flatten_weights(torch.autograd.grad(eata.compute_penalty(), eata.weights)).any()


def test_eata_penalty_limits_weight_drift(model, x):
    distances = []
    for source_rows in (x, None):
        eata = EATA(model, source_rows, max_cosine=2, lr=1e-2)
        for _ in range(20):
            eata(x)
        distances.append(measure_distance(eata.weights, eata.source_weights))
    assert 0 < distances[0] < distances[1] / 2


@pytest.mark.parametrize(("max_cosine", "used_row_count"), [(0.05, 2), (None, 4)])
def test_eata_stalls_on_two_classes_only_with_published_threshold(max_cosine, used_row_count):
    eata = EATA(build_identity_model(2), max_cosine=max_cosine)
    for _ in range(2):
        eata(torch.tensor([[5.0, 0.0], [0.0, 5.0]]).double())  # the running mean becomes (0.5, 0.5)
    assert eata.diagnostics()["rows_used"] == used_row_count


def test_sar_perturbation_ascends_loss_by_distance_rho(model, x):
    sar = SAR(model, rho=0.03)
    scored = score_rows(sar, x)
    loss = compute_entropy(scored.logits).mean()
    perturbed_weights = sar._perturb_weights(loss)
    assert measure_distance(perturbed_weights, sar.weights) == pytest.approx(0.03)
    assert compute_entropy(sar._score_batch(scored.batch, perturbed_weights).logits).mean() > loss


def test_sar_without_perturbation_minimizes_reliable_entropy(model, x):
    sar = SAR(model, rho=0, lr=0.1, collapse=0)
    sar(x)
    entropies = compute_entropy(model(x))
    weights = list(model[1].parameters())
    gradients = torch.autograd.grad(entropies[entropies < 0.4 * math.log(2)].mean(), weights)
    assert_close(flatten_weights(sar.weights), flatten_weights(weights) - 0.1 * flatten_weights(gradients))


def test_sar_restores_source_weights_on_collapse(model, x):
    sar = SAR(model, collapse=1)
    sar(x)
    assert sar.diagnostics()["steps"] == 1
    assert has_source_weights(sar)


def test_cotta_keeps_source_weights_without_augmentation(model, x, monkeypatch):
    monkeypatch.setattr(CoTTA, "_create_optimizer", lambda self: torch.optim.SGD(self.weights, 0.1))
    cotta = CoTTA(model, augment=lambda rows: rows, min_confidence=1)
    assert_close(cotta(x), model(x))
    assert_close(flatten_weights(cotta.weights), flatten_weights(cotta.source_weights))


@pytest.mark.parametrize("restore_chance", [0, 1])
def test_cotta_restores_student_with_given_probability(model, x, restore_chance):
    cotta = CoTTA(model, restore_chance=restore_chance, min_confidence=1)
    cotta(x)
    assert has_source_weights(cotta) == (restore_chance == 1)


@pytest.mark.parametrize("teacher_decay", [0.5, 1])
def test_cotta_freezes_teacher_only_at_decay_one(model, x, teacher_decay):
    cotta = CoTTA(model, teacher_decay=teacher_decay, min_confidence=1)
    cotta(x)
    assert (measure_distance(cotta.teacher, cotta.source_weights) == 0) == (teacher_decay == 1)


def test_lame_without_affinity_returns_model_output(model, x):
    assert_close(LAME(model, pull=0).predict_proba(x), model(x).softmax(1))


@pytest.mark.parametrize("pull", [1.0, None])
class TestLaplacianSmoother:
    @pytest.fixture
    def logits(self, x):
        return torch.randn(len(x), 3).double()

    def test_smoother_ignores_row_order(self, x, logits, pull):
        smoother = LaplacianSmoother(5, pull)
        order = torch.randperm(64)
        assert_close(smoother.smooth_logits(logits[order], x[order]), smoother.smooth_logits(logits, x)[order])

    def test_smoother_ignores_feature_norms(self, x, logits, pull):
        smoother = LaplacianSmoother(5, pull)
        assert_close(smoother.smooth_logits(logits, x * (0.1 + torch.rand(64, 1))), smoother.smooth_logits(logits, x))

    def test_smoother_reaches_fixed_point(self, x, logits, pull):
        probabilities = LaplacianSmoother(5, pull).smooth_logits(logits, x).exp()
        directions = x / x.norm(dim=1, keepdim=True)
        distances = (directions[:, None] - directions).norm(dim=2)
        affinity = (-(distances**2) / (2 * distances.sort().values[:, 4].mean() ** 2)).exp()
        affinity = affinity if pull is None else affinity / affinity.sum(1).mean()
        assert_close(probabilities, (logits + affinity @ probabilities).softmax(1), rtol=0, atol=1e-3)


def test_ods_without_affinity_first_returns_model_output(model, x):
    assert_close(ODS(model, pull=0).predict_proba(x), model(x).softmax(1))


def test_ods_queue_keeps_latest_labels(model, x):
    ods = ODS(model, pull=0)
    ods(x)
    assert torch.equal(ods.label_queue, model(x).argmax(1)[-40:])


def test_ods_loss_is_scaled_entropy_for_uniform_prior(x):
    assert_close(compute_weighted_entropy(x.log_softmax(1), torch.full((4,), 0.25)), compute_entropy(x).mean() / 4)


@pytest.mark.parametrize("lrs", [(0.01, 0.01, 0.01), (1e-5, 5e-4, 1e-4)])
def test_ftat_members_differ_only_by_learning_rate(model, x, lrs):
    ftat = FTAT(model, lrs=lrs)
    ftat(x)
    assert not has_source_weights(ftat)
    assert len({tuple(flatten_weights(member).tolist()) for member in ftat.members}) == len(set(lrs))


def test_ftat_source_prior_affects_only_output(model, x):
    with_prior = FTAT(model, [0.9, 0.1])
    without_prior = FTAT(model)
    for _ in range(2):
        outputs = with_prior(x), without_prior(x)
    assert not torch.allclose(*outputs)
    assert measure_distance(with_prior.weights, without_prior.weights) == 0


def test_ftat_prior_ignores_single_class_batch(x):
    ftat = FTAT(build_identity_model(2), [0.8, 0.2])
    ftat(x[:, :2] + torch.tensor([20, 0]))
    assert ftat.diagnostics()["target_prior"] == pytest.approx([0.8, 0.2])


def test_ftat_prior_follows_published_update(x):
    logits = x[:, :2]
    source_prior = torch.tensor([0.8, 0.2]).double()
    probabilities = logits.softmax(1)
    class_means = torch.stack([probabilities[logits.argmax(1) == label].mean(0) for label in range(2)])
    confident_mean = probabilities[probabilities.amax(1) > 0.7].mean(0)
    target_prior = (source_prior - 0.1 * class_means.inverse() @ confident_mean).softmax(0)
    actual = FTAT(build_identity_model(2), [0.8, 0.2]).predict_proba(logits)
    assert_close(actual, (logits + (target_prior / source_prior).log()).softmax(1))


def test_adaptable_changes_no_weight(model, x):
    method = AdapTable(model, x, (x[:, 0] > 0.5).long(), epochs=2)
    initial_state = copy.deepcopy(method.state_dict())
    method(x)
    assert_close(method.state_dict(), initial_state, rtol=0, atol=0)


def test_adaptable_temperatures_change_only_confidence_of_outer_quartiles(model, x):
    method = AdapTable(model, x, (x[:, 0] > 0.5).long(), epochs=2)
    tempered = method.apply_temperatures(score_rows(method, x))
    probabilities = model(x).softmax(1)
    assert torch.equal(tempered.argmax(1), probabilities.argmax(1))
    change = tempered.amax(1) - probabilities.amax(1)
    assert (change > 1e-12).sum() == (change < -1e-12).sum() == 16


def test_adaptable_applies_only_temperatures_at_source_prior(x):
    logits = torch.cat([x[:32, :2], x[:32, :2].flip(1)])  # the mean probability is (0.5, 0.5)
    method = AdapTable(build_identity_model(2), logits, logits.argmax(1), epochs=0)
    assert method.sharpening == 10
    assert_close(method.predict_proba(logits), method.apply_temperatures(score_rows(method, logits)))


def test_em_iteration_increases_likelihood():
    prior = torch.tensor(SOURCE_PRIOR).double()
    ratios = sample_gaussian_stream([0.1, 0.1, 0.8], 200)[0].softmax(1) / prior
    log_likelihoods = []
    for _ in range(8):
        log_likelihoods.append((ratios @ prior).log().sum())
        prior = run_em_iteration(ratios, prior)
    assert (torch.stack(log_likelihoods).diff() > 0).all()


def test_em_preserves_stream_at_source_prior(model, x):
    assert_close(EM(model, model(x).softmax(1).mean(0).detach())(x), model(x))


@pytest.mark.parametrize("name", ["em", "bbse", "soft bbse"])
def test_prior_estimator_recovers_target_prior(name):
    if name == "em":
        method = EM(build_identity_model(3), SOURCE_PRIOR, window=6000)
        method(sample_gaussian_stream([0.9, 0.05, 0.05], 3000)[0])  # these rows leave the window
    else:
        method = BBSE(build_identity_model(3), *sample_gaussian_stream(SOURCE_PRIOR, 6000), soft=name != "bbse")
    for logits in sample_gaussian_stream([0.1, 0.3, 0.6], 6000)[0].split(1000):
        method(logits)
    assert method.diagnostics()["target_prior"] == pytest.approx([0.1, 0.3, 0.6], abs=0.025)


def test_bbse_preserves_source_rows():
    logits, labels = sample_gaussian_stream(SOURCE_PRIOR, 300)
    assert_close(BBSE(build_identity_model(3), logits, labels)(logits), logits)


def test_bbse_weights_are_prior_ratios_for_perfect_classifier():
    source_labels, target_labels = ((torch.arange(10000) >= zero_count).long() for zero_count in (8000, 4000))
    bbse = BBSE(build_identity_model(2), torch.eye(2).double()[source_labels], source_labels)
    logits = torch.eye(2).double()[target_labels]
    probabilities = bbse.predict_proba(logits)
    assert bbse.compute_class_weights().tolist() == pytest.approx([0.5, 3.0], abs=0.005)
    assert_close(probabilities, (logits + bbse.compute_class_weights().log()).softmax(1))


def test_bbse_preserves_output_with_singular_confusion_matrix(x):
    logits = x[:, :2] + torch.tensor([20, 0])
    with pytest.warns(UserWarning, match="cannot be inverted"):
        bbse = BBSE(build_identity_model(2), logits, (x[:, 0] > 0).long())
    assert_close(bbse(x[:, :2]), x[:, :2])


def test_divide_by_prior_renormalizes_ratio(model, x):
    expected = model(x).softmax(1) / torch.tensor([0.75, 0.25])
    assert_close(DivideByPrior(model, [3, 1]).predict_proba(x), expected / expected.sum(1, keepdim=True))
