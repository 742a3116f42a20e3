"""Profile the objective's stages on one CPU core: `python benchmarks/profile_objective.py [FILE]`.

FILE is as for `pft3a bench --inputs`.
"""

import sys
from pathlib import Path

import torch

from pft3a_fast import ops
from pft3a_fast.backend import native
from pft3a_fast.bench import FileInput, ModelInput, time_interleaved
from pft3a_fast.ops import stages
from pft3a_fast.ops.objective import allocate_alignment


class NoOpFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, features):
        return logits.new_empty(())

    @staticmethod
    def backward(ctx, grad):
        return gradients


torch.set_num_threads(1)
operator_input = FileInput(Path(sys.argv[1])) if sys.argv[1:] else ModelInput("mlp")
logits, features = operator_input.load_tensors()
leaves = [tensor.detach().requires_grad_() for tensor in (logits, features)]
gradients = torch.empty_like(logits), torch.empty_like(features)
split = stages.split(logits, features, 0.7)
alignment = allocate_alignment(features, 5)
values, basis, projected, slopes = alignment
partition = (split.groups, split.counts)
mask = split.groups == ops.SOURCE
covariance = ops.masked_moments(features, mask)[1]
scalars = torch.ones(3).unbind()

workloads = {
    "split kernel": lambda: native.split(logits, features, None, 0.7, *split),
    "alignment kernel": lambda: native.objective(features, split.entropy, *partition, 1.0, 0.1, scalars, *alignment),
    "  top_eigh alone": lambda: native.top_eigh(covariance, values, basis),
    "  projected_kl alone": lambda: native.projected_kl(features, mask, basis, *scalars, projected, slopes),
    "backward kernel": lambda: native.objective_backward(
        logits, features, *partition, basis, projected, slopes, None, 1.0, 0.1, *gradients
    ),
    "an autograd.Function that does nothing": lambda: torch.autograd.grad(NoOpFunction.apply(*leaves), leaves),
    "ops.objective, forward + backward": lambda: torch.autograd.grad(ops.objective(*leaves).loss, leaves),
}
print(f"{operator_input}: {int(covariance.diagonal().count_nonzero())} of {len(covariance)} features vary")
for name, timing in zip(workloads, time_interleaved(list(workloads.values()), torch.device("cpu"), 0.5), strict=True):
    print(f"{name:42}{timing.median:6.0f} us, {timing.best:6.0f} at best")
