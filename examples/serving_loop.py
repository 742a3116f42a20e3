"""Serve requests of any size. A label shift arrives, and is detected, corrected, and confirmed by late labels."""

import random
import tempfile
from pathlib import Path

import torch

from pft3a_fast import PFT3A, demo

REQUEST_SIZES = [1, 8, 60, 512]

device = "cuda" if torch.cuda.is_available() else "cpu"
task = demo.load()
model = task.model.to(device)
validation_rows, validation_labels = (tensor.to(device) for tensor in task.source)
rows, labels = (tensor.to(device) for tensor in task.build_streams()["no shift"])
generator = random.Random(0)


def start_adapter(state_path: Path) -> PFT3A:
    adapter = PFT3A(model, source_rows=validation_rows, source_labels=validation_labels)
    if state_path.exists():
        adapter.load(state_path)
    adapter.warmup(rows[: max(REQUEST_SIZES)])
    return adapter


@torch.inference_mode()
def serve_requests(adapter: PFT3A, indices: list[int]) -> None:
    start = 0
    while start < len(indices):
        stop = start + generator.choice(REQUEST_SIZES)
        adapter.predict_proba(rows[indices[start:stop]]).cpu()  # the response
        start = stop


usual_indices = list(range(len(rows)))
sampling_weights = (1 + 9 * labels).tolist()  # high earners come ten times as often
shifted_indices = generator.choices(usual_indices, sampling_weights, k=len(rows))

with tempfile.TemporaryDirectory() as directory:
    state_path = Path(directory, "adapter.safetensors")
    for traffic, indices in [("usual", usual_indices), ("shifted", shifted_indices)]:
        adapter = start_adapter(state_path)  # as after a restart
        serve_requests(adapter, indices)
        adapter.save(state_path)
        diagnostics = adapter.diagnostics()
        print(f"After {traffic} traffic the verdict is {diagnostics['shift']!r}. {diagnostics['explanation']}")
        print(f"true proportion of high earners in {traffic} traffic: {labels[indices].float().mean():.2f}")
        print(f"estimated proportion of high earners in {traffic} traffic: {diagnostics['target_prior'][1]:.2f}")

labelled_indices = shifted_indices[-300:]  # the last people's incomes become known
adapter.feedback(rows[labelled_indices], labels=labels[labelled_indices])
scores = adapter.diagnostics()["feedback"]
print(f"unadapted accuracy on late labels: {scores['unadapted_accuracy']:.3f}")
print(f"adapted accuracy on late labels: {scores['accuracy']:.3f}")
print(f"minimum gain, with 95% confidence: {scores['accuracy_change_interval'][0]:.3f}")
