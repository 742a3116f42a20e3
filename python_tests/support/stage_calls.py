"""Records calls of the correction's kernels, one stage at a time, and compares each with its reference."""

import random
from typing import NamedTuple

import torch
from support.populations import COLUMN_COUNT, FLAG, IGNORED, SKEWED, Population, change_column

from pft3a_fast.backend import native
from pft3a_fast.correction import CorrectionConfig, SourceStatistics, create_corrector
from pft3a_fast.correction.fields import PackedTensorViews
from pft3a_fast.reference import correction as reference


class KernelCall(NamedTuple):
    """The arguments before a call, and those that it wrote afterwards, all on the CPU."""

    kernel_name: str
    arguments: dict
    results: dict

    @property
    def stage(self):
        return self.arguments.get("only_stage", self.kernel_name)


def copy_argument(value):
    if isinstance(value, PackedTensorViews):
        return value.copy_to("cpu")
    return value.to("cpu", copy=True) if torch.is_tensor(value) else value


def record_call(kernel_name, result_names, **arguments):
    """Run a kernel on `arguments`, in place."""
    copies = {name: copy_argument(value) for name, value in arguments.items()}
    flat_arguments = {name: getattr(value, "flat", value) for name, value in arguments.items()}
    getattr(native, kernel_name)(arguments["state"].sizes, **flat_arguments)
    return KernelCall(kernel_name, copies, {name: copy_argument(arguments[name]) for name in result_names})


def find_mismatch(call):
    """Return a description of the first field in which the reference differs from the kernel, or ""."""
    arguments = call.arguments | {name: copy_argument(call.arguments[name]) for name in call.results}
    getattr(reference, call.kernel_name)(**arguments)
    for result_name, result in call.results.items():
        is_packed = isinstance(result, PackedTensorViews)
        actual = result.flat if is_packed else result
        expected = arguments[result_name].flat if is_packed else arguments[result_name]
        relative_tolerance = max(1e-6 if result_name == "state" else 2e-5, torch.finfo(actual.dtype).eps)
        scale = len(arguments["logits"]) / 10 if result_name == "statistics" else 1
        is_close = torch.isclose(actual, expected, relative_tolerance, relative_tolerance * scale, equal_nan=True)
        if not is_close.all():
            index = int((~is_close).flatten().nonzero()[0])
            views = result.views if is_packed else {result_name: result}
            field_name = [name for name, view in views.items() if view.storage_offset() <= index][-1]
            values = f"{actual.flatten()[index]:.7g}, expected {expected.flatten()[index]:.7g}"
            return f"stage {call.stage}: {field_name} is {values}"
    return ""


def record_step(corrector, columns, logits, row_count=None, excluded_columns=None, is_counted=True):
    """Run one step of `corrector`, and return its calls."""
    statistics = PackedTensorViews(corrector.sizes, "statistics", columns.device)
    statistics.flat.fill_(torch.nan)
    shared = {"source": corrector.source, "state": corrector.state, "logits": logits, "row_count": row_count}
    batch = {"columns": columns, "excluded_columns": excluded_columns, "statistics": statistics}
    output = torch.empty_like(logits)
    calls = [record_call("apply_correction", ["state", "output"], **shared, is_counted=is_counted, output=output)]
    calls.append(record_call("accumulate_statistics", ["statistics"], **shared, **batch))
    update = shared | {"statistics": statistics, "max_cost": corrector.max_cost}
    for stage in reference.STAGES:
        calls.append(record_call("update_correction", ["state"], **update, only_stage=stage))
        if not corrector.state.is_usable:
            break
    return calls


def corrupt_cells(rows):
    rows = rows.clone()
    rows[::7, IGNORED] = torch.nan
    rows[5::50, SKEWED] = 40
    rows[3] = -999
    rows[9, 0] = torch.inf
    rows[11, 1] = 1e30
    return rows


# Each takes rows and a severity from 0 to 1.
CHANGES = [
    lambda rows, severity: change_column(rows, 0, lambda cells: cells + 3 * severity),
    lambda rows, severity: change_column(rows, 1, lambda cells: cells * (1 + 7 * severity)),
    lambda rows, severity: change_column(rows, slice(FLAG), lambda cells: cells * (0.6 + severity) + 0.8 * severity),
    lambda rows, severity: change_column(rows, IGNORED, lambda cells: cells.where(cells > 2 * severity - 1, torch.nan)),
    lambda rows, severity: rows[rows[:, int(severity * 40) % COLUMN_COUNT].argsort()[: 200 + int(200 * severity)]],
    lambda rows, severity: rows[torch.randint(40 + int(300 * severity), (len(rows),)) % len(rows)],
    lambda rows, severity: rows.where(torch.rand(len(rows), 1) > 0.6 + 0.2 * severity, rows[0]),
    lambda rows, severity: corrupt_cells(rows),
    lambda rows, severity: rows.where(torch.arange(len(rows))[:, None] < 24 + 16 * severity, torch.nan),
]
PRIORS = [(0.85, 0.15), (0.7, 0.3), (0.6, 0.3, 0.1), (0.9, 0.1), (0.3, 0.2, 0.2, 0.15, 0.15)]
SOURCE_KINDS = ["labels", "nothing", "rows", "ordered rows", "nothing", "moments", "labels"]


class RandomStream:
    """A random corrector on a stream in which shifts, faults and labels come and go."""

    def __init__(self, seed, device):
        torch.manual_seed(seed)
        self.random = random.Random(seed)
        self.device = torch.device(device)
        prior = PRIORS[seed % len(PRIORS)]
        self.population = Population(prior, self.random.choice([0.15, 0.25, 0.45]), seed=seed)
        self.population.scale_logits(self.random.choice([1, 1, 1, 5]))
        if seed % 4 == 3:
            self.population.add_class_weights()
        self.has_single_logit = len(prior) == 2 and seed % 2 == 0
        self.dtype = self.random.choice([torch.float32] * 3 + [torch.bfloat16, torch.float16])
        source = self.measure_source(SOURCE_KINDS[seed % len(SOURCE_KINDS)])
        output = "calibrated" if source and source.has_labels and seed % 3 == 0 else "model"
        config = CorrectionConfig.resolve(source_prior=prior if seed % 3 == 2 else None, output=output)
        self.corrector = create_corrector(config, len(prior), COLUMN_COUNT, self.device, source)

    def compute_logits(self, rows):
        logits = self.population.compute_logits(change_column(rows, IGNORED, torch.zeros_like))
        if logits.shape[1] > 3:
            logits[::9, 0] = -torch.inf
            logits[4::50, 1] = torch.inf
            logits[7::50] = -torch.inf
        return (logits.diff() if self.has_single_logit else logits).to(self.device, self.dtype)

    def measure_source(self, kind):
        if kind in ("nothing", "moments"):
            is_standardized = torch.arange(COLUMN_COUNT) < FLAG
            return SourceStatistics.from_standardized_columns(is_standardized) if kind == "moments" else None
        rows, labels = self.population.draw_rows(9000 if kind == "ordered rows" else self.random.choice([300, 1000]))
        if kind == "ordered rows":
            rows[:, :3] += 0.2 * torch.randn(18, 3).repeat_interleave(500, 0)
        rows[-200::10] = rows[-1].clone()
        rows = corrupt_cells(rows)
        return SourceStatistics.from_rows(rows, self.compute_logits(rows), labels=labels if kind == "labels" else None)

    def draw_regime(self):
        """Return class shares, a drift of the columns, and a change of the rows."""
        prior = self.population.prior
        shares = prior.lerp(prior.flip(0), self.random.choice([0, 0.1, 0.3, 0.6, 1]))
        drift = self.random.choice([0, 0.1, 0.5]) * self.random.random() * torch.randn(COLUMN_COUNT)
        change = self.random.choice([lambda rows, severity: rows] * 9 + CHANGES)
        severity = self.random.random()
        return shares, drift * (torch.arange(COLUMN_COUNT) < FLAG), lambda rows: change(rows, severity)

    def record_calls(self, step_count=9):
        calls = []
        for step in range(step_count):
            if step % 3 == 0 or self.random.random() < 0.15:
                shares, drift, change_rows = self.draw_regime()
            rows, labels = self.population.draw_rows(self.random.choice([300, 700, 1100]), shares)
            if step % 4 == 1:
                is_flipped = torch.rand(len(labels)) < self.random.choice([0, 0.3])
                labels = labels.where(~is_flipped, 1)[:100]
                self.corrector.add_feedback(rows[:100], self.compute_logits(rows[:100]), labels)
            rows = change_rows(rows + drift)
            row_count = torch.tensor(len(rows) - 3, dtype=torch.int32, device=self.device) if step % 4 == 3 else None
            excluded = (torch.arange(COLUMN_COUNT) == 1).double().to(self.device) if step == 6 else None
            batch = (rows.to(self.device), self.compute_logits(rows), row_count, excluded)
            calls += record_step(self.corrector, *batch, is_counted=step != 2)
        return calls


def record_shape_calls(device, row_count, column_count, class_count, has_source_rows):
    """Two steps on a linear model's random inputs."""
    weight = torch.randn(column_count, class_count) / max(column_count, 1) ** 0.5

    def compute_logits(rows):
        return rows @ weight + torch.randn(len(rows), class_count)

    source_rows = torch.randn(300, column_count)
    source_logits = compute_logits(source_rows)
    labels = torch.multinomial(source_logits.softmax(1), 1)[:, 0]
    source = SourceStatistics.from_rows(source_rows, source_logits, labels=labels) if has_source_rows else None
    corrector = create_corrector(CorrectionConfig.resolve(), class_count, column_count, torch.device(device), source)
    calls = []
    for _ in range(2):
        rows = torch.randn(row_count, column_count) + 0.2
        logits = compute_logits(rows) + torch.linspace(1, 0, class_count)
        calls += record_step(corrector, rows.to(device), logits.to(device))
    return calls


# Rows, columns and classes.
SHAPES = [
    (32, 1, 2),
    (33, 0, 2),
    (257, 1, 3),
    (5400, 3, 2),
    (130, 33, 9),
    (300, 20, 32),
    (300, 20, 33),
    (70, 300, 2),
    (300, 17, 70),
    (200, 2, 300),
]
