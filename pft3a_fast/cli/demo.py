"""`pft3a demo`"""

import argparse
from collections.abc import Iterable

import torch

from pft3a_fast import PFT3A, demo
from pft3a_fast.shifts import serve_stream
from pft3a_fast.utils.devices import add_device_argument, choose_device

BATCH_SIZE = 1024


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device_argument(parser)


def _print_row(title: str, cells: Iterable[str]) -> None:
    print(f"{title:44}" + "".join(f"{cell:>15}" for cell in cells), flush=True)


def run(args: argparse.Namespace) -> None:
    device = choose_device(args.device)
    print("Training an MLP to predict income from people without a bachelor's degree (UCI Adult)...\n", flush=True)
    task = demo.load()
    model = task.model.to(device)
    streams = task.build_streams()
    source_rows, source_labels = (tensor.to(device) for tensor in task.source)
    recommended = PFT3A(model, source_rows=source_rows, source_labels=source_labels)
    methods = {
        "unadapted": model,
        "PFT3A(model, source_rows=x, source_labels=y)": recommended,
        "PFT3A(model, source_rows=x)": PFT3A(model, source_rows=source_rows),
        "PFT3A(model)": PFT3A(model),
        "PFT3A.paper(model)": PFT3A.paper(model),
    }
    verdicts = []
    _print_row("accuracy, %", streams)
    for name, method in methods.items():
        accuracies = []
        for rows, labels in streams.values():
            if isinstance(method, PFT3A):
                method.reset()
            predictions = serve_stream(method, rows.to(device), BATCH_SIZE).log_probabilities.argmax(1)
            accuracies.append(f"{100 * torch.eq(predictions, labels).double().mean():.1f}")
            if method is recommended:
                verdicts.append(recommended.diagnostics()["shift"])
        _print_row(name, accuracies)
    _print_row("verdict, with labelled source rows", verdicts)

    diagnostics = recommended.diagnostics()
    backend = diagnostics["backend"]
    description = "the PyTorch reference" if backend == "reference" else f"native {backend.upper()} kernels"
    if diagnostics["graph"]:
        description += ", replayed from CUDA graphs"
    print(f"\nBack end: {description}; batches of {BATCH_SIZE:,}.")
