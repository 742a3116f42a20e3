"""A soak test with varying batch sizes and non-finite cells: `python benchmarks/soak.py [--batches N] [--device cuda]`.

Prints accuracy periodically, and fails if memory grows or accuracy ends over 2 points below that with fixed weights.
"""

import argparse
import random
import sys

import torch
from torch import Tensor

from pft3a_fast import PFT3A, demo
from pft3a_fast.utils.devices import add_device_argument, choose_device, measure_peak_bytes

REPORT_COUNT = 10
MAX_BATCH_SIZE = 1024
CORRUPTED_BATCH_PROPORTION = 0.02
MEMORY_TOLERANCE_MIB = 8
ACCURACY_TOLERANCE = 2  # in points


def draw_batch(rows: Tensor, labels: Tensor, generator: random.Random) -> tuple[Tensor, Tensor]:
    """Return 0 to `MAX_BATCH_SIZE` rows, log-uniformly many, and their labels. Some batches have a non-finite cell."""
    row_count = int((MAX_BATCH_SIZE + 2) ** generator.random()) - 1
    indices = torch.randint(len(rows), (row_count,), device=rows.device)
    x = rows[indices]
    if row_count and generator.random() < CORRUPTED_BATCH_PROPORTION:
        x[generator.randrange(row_count), generator.randrange(x.shape[1])] = generator.choice([torch.nan, torch.inf])
    return x, labels[indices]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=100_000)
    add_device_argument(parser)
    args = parser.parse_args()
    device = choose_device(args.device)
    task = demo.load()
    model = task.model.to(device)
    rows, labels = (tensor.to(device) for tensor in task.shifted)
    adapters = {"adapting": PFT3A(model), "fixed weights": PFT3A(model, lr=0)}
    for adapter in adapters.values():
        adapter.warmup(rows[:MAX_BATCH_SIZE])

    generator = random.Random(0)
    torch.manual_seed(0)
    accuracies: dict[str, float] = {}

    def serve_intervals(report_indices: range) -> None:
        for report_index in report_indices:
            correct_counts = dict.fromkeys(adapters, 0)
            row_count = 0
            for _ in range(args.batches // REPORT_COUNT):
                x, y = draw_batch(rows, labels, generator)
                row_count += len(x)
                for name, adapter in adapters.items():
                    correct_counts[name] += (adapter(x).argmax(1) == y).sum()
            accuracies.update({name: 100 * int(count) / row_count for name, count in correct_counts.items()})
            scores = ", ".join(f"{name} {accuracy:.2f}%" for name, accuracy in accuracies.items())
            print(f"{(report_index + 1) * args.batches // REPORT_COUNT:>8,} batches: {scores}", flush=True)

    def measure_peak_mib(report_indices: range) -> float:
        return (measure_peak_bytes(lambda: serve_intervals(report_indices), device) or 0) / 2**20

    # Each peak is relative to the memory in use at its start, so only a leak makes the longer run's peak higher.
    first_peak = measure_peak_mib(range(1))
    later_peak = measure_peak_mib(range(1, REPORT_COUNT))
    print(f"Memory rose by at most {first_peak:.0f} MiB in the first tenth, and {later_peak:.0f} MiB in the rest")
    diagnostics = adapters["adapting"].diagnostics()
    print({key: diagnostics[key] for key in ("rows", "bad_rows", "steps", "updates", "non_finite_updates", "graphs")})
    if later_peak > first_peak + MEMORY_TOLERANCE_MIB:
        sys.exit(f"peak memory grew by more than {MEMORY_TOLERANCE_MIB} MiB")
    if accuracies["adapting"] < accuracies["fixed weights"] - ACCURACY_TOLERANCE:
        sys.exit(f"accuracy ended more than {ACCURACY_TOLERANCE} points below that with fixed weights")


if __name__ == "__main__":
    main()
