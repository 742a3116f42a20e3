"""Tables with a known distribution and their Bayes classifier, so that the right correction is known too."""

import torch
from torch import nn

from pft3a_fast import PFT3A

COLUMN_COUNT = 16
AGE, VISITS, CODE, SKEWED, IGNORED, CORRELATED, FLAG, RARE_FLAG = range(8, 16)  # after eight Gaussian columns


class Population:
    """`spread` sets the distance between the classes. Every column but the flags is standardized, unless `is_raw`."""

    def __init__(self, prior=(0.85, 0.15), spread=0.45, is_raw=False, seed=0):
        self.prior = torch.tensor(prior)
        self.generator = torch.Generator().manual_seed(seed)
        self.means = spread * (torch.randn(len(prior), 8, generator=self.generator) * 0.7).clamp(-1, 1)
        self.means[1] = self.means[0] + spread * torch.tensor([1.6, -1.4, 1.2, 1, -1, 0.8, 0.6, 0.4])
        self.flag_rates = torch.linspace(0.2, 0.5, len(prior))
        self.center = torch.zeros(COLUMN_COUNT)
        self.scale = torch.ones(COLUMN_COUNT)
        if not is_raw:
            self.scale[:FLAG], self.center[:FLAG] = torch.std_mean(self.draw_rows(30_000)[0][:, :FLAG], 0)
        head = nn.Linear(COLUMN_COUNT, len(prior))
        weight = torch.zeros_like(head.weight)
        weight[:, :8] = self.means
        weight[:, FLAG] = self.flag_rates.logit()
        bias = self.prior.log() - self.means.square().sum(1) / 2 + (1 - self.flag_rates).log()
        head.load_state_dict({"weight": weight * self.scale, "bias": bias + weight @ self.center})
        self.model = nn.Sequential(head).eval()

    def draw_rows(self, row_count, shares=None):
        """Return rows and their labels."""
        shares = self.prior if shares is None else torch.as_tensor(shares)
        labels = torch.multinomial(shares, row_count, True, generator=self.generator)
        normal = torch.randn(row_count, 12, generator=self.generator)
        uniform = torch.rand(row_count, 4, generator=self.generator)
        rows = torch.empty(row_count, COLUMN_COUNT)
        rows[:, :8] = self.means[labels] + normal[:, :8]
        rows[:, AGE] = (18 + 60 * uniform[:, 0]).floor()
        rows[:, CODE] = (6 * uniform[:, 1]).floor()
        rows[:, VISITS] = (normal[:, 8] + 1.5).exp().floor()
        rows[:, SKEWED] = normal[:, 9].exp()
        rows[:, IGNORED] = normal[:, 10]
        rows[:, CORRELATED] = 0.8 * rows[:, 7] + 0.6 * normal[:, 11]
        rows[:, FLAG] = uniform[:, 2] < self.flag_rates[labels]
        rows[:, RARE_FLAG] = uniform[:, 3] < 0.01
        return (rows - self.center) / self.scale, labels

    def compute_logits(self, rows):
        return self.model(rows).detach()

    def compute_true_correction(self, shares):
        log_ratios = (torch.as_tensor(shares) / self.prior).log()
        return log_ratios - log_ratios.mean()

    def add_class_weights(self):
        """Turn the model into one that was trained with balanced class weights."""
        self.model[0].bias.data -= self.prior.log()

    def scale_logits(self, factor):
        for parameter in self.model.parameters():
            parameter.data *= factor

    def create_adapter(self, knowledge="rows", source_row_count=2048, **options):
        """`knowledge` is what the adapter is given of the source: one of KNOWLEDGE."""
        rows, labels = self.draw_rows(source_row_count)
        source_options = {
            "nothing": {},
            "rows": {"source_rows": rows},
            "prior": {"source_rows": rows, "source_prior": self.prior},
            "labels": {"source_rows": rows, "source_labels": labels},
        }
        return PFT3A(self.model, **source_options[knowledge], **options)

    def measure_gain(self, adapter, rows, labels, batch_size=1024):
        """Return the points of accuracy that `adapter` gains over the model."""
        adapted_accuracy = compute_accuracy(serve_rows(adapter, rows, batch_size), labels)
        return adapted_accuracy - compute_accuracy(self.model(rows), labels)


KNOWLEDGE = ("nothing", "rows", "prior", "labels")


def change_column(rows, column, change):
    rows = rows.clone()
    rows[:, column] = change(rows[:, column])
    return rows


def serve_rows(adapter, rows, batch_size=1024):
    return torch.cat([adapter(batch) for batch in rows.split(batch_size)])


def compute_accuracy(logits, labels):
    return 100 * (logits.argmax(1) == labels).double().mean().item()
