"""Wrap a trained model in one line, and compare it with the unadapted one on a shifted stream."""

import torch

from pft3a_fast import PFT3A, demo

task = demo.load()  # an MLP trained on people of whom 16% have a high income
validation_rows, validation_labels = task.source
rows, labels = task.build_streams()["label shift"]  # now 60% do; these labels are used only for scoring

adapter = PFT3A(task.model, source_rows=validation_rows, source_labels=validation_labels)

with torch.no_grad():
    for name, model in [("unadapted", task.model), ("adapted", adapter)]:
        logits = torch.cat([model(batch) for batch in rows.split(1024)])
        print(f"{name} accuracy: {(logits.argmax(1) == labels).float().mean():.3f}")
print(adapter.diagnostics()["explanation"])
