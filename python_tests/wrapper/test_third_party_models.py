"""PFT3A on the models of other libraries, and under torch's own wrappers."""

import copy

import pytest
import torch
import torch.distributed as dist
from support.third_party_models import BUILDERS, build_case, build_pytorch_tabular, sample_rows
from torch.testing import assert_close

from pft3a_fast import PFT3A
from pft3a_fast.graphs import HostSyncGuard, NotCapturableError
from pft3a_fast.graphs.checks import check_row_dimension
from pft3a_fast.sklearn import PFT3AClassifier

pytestmark = pytest.mark.slow  # the packages take seconds to import

ROW_COUNT = 256

# The models that run eagerly on a GPU, as docs/models.md lists them.
EAGER_REASONS = {
    "tab-transformer TabTransformer": "value on the host",
    "tab-transformer FTTransformer, return_attn": "does not have a row per example",
    "pytorch-tabular FTTransformer": "copy out of meta",
    "pytorch-tabular GANDALF": "value on the host",
    "pytorch-frame TabNet": "builds a tensor from Python values",
}


@pytest.fixture(scope="module", params=BUILDERS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def case(name):
    case = build_case(name, width=16)
    case.model.eval()
    return case


def sample_arguments(case, row_count=ROW_COUNT, seed=0, device="cpu"):
    return case.build_arguments(*(tensor.to(device) for tensor in sample_rows(row_count, seed)))


def get_scores(output):
    return output["logits"] if isinstance(output, dict) else output[0] if isinstance(output, tuple) else output


def compute_member_probabilities(name, output):
    """Return [n, members, K], reading `output` as its library documents it."""
    scores = get_scores(output).detach().double()
    if name == "skorch NeuralNetBinaryClassifier":
        scores = torch.stack([torch.zeros_like(scores), scores], 1)
    probabilities = scores if name == "skorch NeuralNetClassifier" else scores.softmax(-1)
    return probabilities if scores.ndim == 3 else probabilities[:, None]


def test_uncalibrated_adapter_returns_model_output(case):
    expected = case.model(*sample_arguments(case))
    actual = PFT3A(case.model, calibrate=False)(*sample_arguments(case))
    assert type(actual) is type(expected)
    assert_close(actual, expected)


def test_uncalibrated_adapter_returns_mean_probability(name, case):
    expected = compute_member_probabilities(name, case.model(*sample_arguments(case))).mean(1).float()
    assert_close(PFT3A(case.model, calibrate=False).predict_proba(*sample_arguments(case)), expected)


def test_adapter_reweights_output_by_estimated_prior(name, case):
    adapter = PFT3A.paper(case.model)
    actual = compute_member_probabilities(name, adapter(*sample_arguments(case)))
    diagnostics = adapter.diagnostics()
    ratio = torch.tensor(diagnostics["target_prior"]) / torch.tensor(diagnostics["source_prior"])
    assert ratio.log().abs().max() > 1e-3
    weighted = compute_member_probabilities(name, case.model(*sample_arguments(case))) * ratio
    assert_close(actual, weighted / weighted.sum(-1, keepdim=True), atol=1e-5, rtol=0)


def test_adapter_changes_only_its_own_parameters(case):
    initial_state = copy.deepcopy(case.model.state_dict())
    adapter = PFT3A.paper(case.model, lr=1e-2)
    with torch.inference_mode():
        for seed, row_count in enumerate([1, ROW_COUNT, 0, 200, 56]):
            rows = sample_rows(row_count, seed)
            scores = get_scores(adapter(*case.build_arguments(*rows)))
            assert len(scores) == row_count
            assert scores.isfinite().all()
            assert_close(rows, sample_rows(row_count, seed))
    diagnostics = adapter.diagnostics()
    assert (diagnostics["steps"], diagnostics["updates"]) == (2, 2)
    assert_close(case.model.state_dict(), initial_state, atol=0, rtol=0)
    adapted_state = adapter.network.model.state_dict()
    changed_keys = {key for key, value in adapted_state.items() if not torch.equal(value, initial_state[key])}
    assert changed_keys
    assert changed_keys <= dict(case.model.named_parameters(remove_duplicate=False)).keys()  # no BatchNorm statistic


def test_restored_adapter_continues_identically(case, tmp_path):
    adapter = PFT3A.paper(case.model)
    adapter(*sample_arguments(case))
    adapter(*sample_arguments(case, 200))
    adapter.save(tmp_path / "state")
    loaded = PFT3A.paper(case.model)
    loaded.load(tmp_path / "state")
    copied = copy.deepcopy(adapter)
    for row_count in (100, 7):
        expected, *actual = (each(*sample_arguments(case, row_count, seed=1)) for each in (adapter, loaded, copied))
        assert_close(actual, [expected] * 2, atol=0, rtol=0)


def test_adapter_and_snapshot_repair_rescaled_column(case):
    adapter = PFT3A(case.model, source_rows=sample_arguments(case, 512))
    for seed in range(1, 4):
        numbers, codes = sample_rows(ROW_COUNT, seed)
        corrupted = case.build_arguments(torch.cat([100 * numbers[:, :1] + 300, numbers[:, 1:]], 1), codes)
        adapter(*corrupted)
    assert len(adapter.diagnostics()["repaired_columns"]) == 1
    with adapter.frozen():
        output = adapter(*corrupted)
    assert_close(adapter.snapshot()(*corrupted), output, atol=1e-4, rtol=1e-4)
    clean_scores = get_scores(case.model(*case.build_arguments(numbers, codes)))
    unrepaired_error = (get_scores(case.model(*corrupted)) - clean_scores).norm()
    assert (get_scores(output) - clean_scores).norm() <= 0.5 * unrepaired_error


def test_adapter_rejects_multi_target_pytorch_tabular_model():
    case = build_pytorch_tabular("CategoryEmbeddingModel", 16, targets=["y", "y2"])
    with pytest.raises(ValueError, match="several targets"):
        PFT3A(case.model)(*sample_arguments(case))


class MetaSyncGuard(HostSyncGuard):
    """The meta device substitutes for a GPU: it too has no values on the host."""

    @staticmethod
    def is_on_device(tensor):
        return tensor.is_meta


def test_capture_checks_identify_eager_models(name):
    case = build_case(name, width=16)
    runner = PFT3A(case.model).network
    try:
        batch = runner.parse_call(sample_arguments(case), {})
        assert batch.is_separable
        assert not batch.spec.non_trainable_reason
        check_row_dimension(runner.run_model(batch).leaves, ROW_COUNT)
        model = case.model.eval().to("meta")
        arguments = sample_arguments(case, device="meta")
        with MetaSyncGuard():
            get_scores(model(*arguments)).sum().backward()
        reason = "captured"
    except (NotCapturableError, NotImplementedError) as error:
        reason = str(error)
    assert EAGER_REASONS.get(name, "captured") in reason


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:PFT3A runs this model eagerly")
def test_graph_replay_matches_eager(name, case):
    model = copy.deepcopy(case.model).cuda()
    graphed = PFT3A.paper(model)
    eager = PFT3A.paper(model, cuda_graphs=False)
    for seed, row_count in enumerate([ROW_COUNT, 300, 5, ROW_COUNT]):
        arguments = sample_arguments(case, row_count, seed, "cuda")
        assert_close(graphed(*arguments), eager(*arguments), atol=1e-3, rtol=1e-3)
    assert graphed.diagnostics()["graph"] == (name not in EAGER_REASONS), graphed.diagnostics()["eager_reason"]


def test_estimator_wraps_model(name, case):
    expected = compute_member_probabilities(name, case.model(*sample_arguments(case, 50))).mean(1)
    estimator = PFT3AClassifier.from_fitted(
        case.model,
        lambda rows: case.build_arguments(*rows),
        classes=range(expected.shape[1]),
        batch_size=20,
        device="cpu",
    )
    assert_close(torch.from_numpy(estimator.predict_proba(sample_rows(50))), expected, atol=1e-5, rtol=0)


@pytest.fixture
def single_process_group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def compile_model(model):
    return torch.compile(model, backend="aot_eager")


def compile_in_place(model):
    model.compile(backend="aot_eager")
    return model


def compile_first_block(model):
    model.blocks[0] = compile_model(model.blocks[0])
    return model


WRAPPERS = {
    "torch.compile": compile_model,
    "Module.compile": compile_in_place,
    "compiled block": compile_first_block,
    "DistributedDataParallel": torch.nn.parallel.DistributedDataParallel,
    "both": lambda model: compile_model(torch.nn.parallel.DistributedDataParallel(model)),
}


@pytest.mark.usefixtures("single_process_group")
@pytest.mark.parametrize("wrapper_name", WRAPPERS)
def test_adapter_ignores_torch_wrappers(wrapper_name):
    case = build_case("rtdl ResNet", width=16)
    wrapped = WRAPPERS[wrapper_name](copy.deepcopy(case.model)).eval()
    initial_output = wrapped(*sample_arguments(case))
    adapter = PFT3A.paper(wrapped, lr=1e-2)
    reference = PFT3A.paper(case.model, lr=1e-2)
    for seed in range(3):
        arguments = sample_arguments(case, seed=seed)
        assert_close(adapter(*arguments), reference(*arguments), atol=0, rtol=0)
    assert_close(wrapped(*sample_arguments(case)), initial_output, atol=0, rtol=0)
