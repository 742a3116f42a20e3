"""Use the fused objective in a training loop of your own, and rebuild it from the five single operators."""

import torch
from torch import nn

from pft3a_fast import ops

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
body = nn.Sequential(nn.Linear(20, 64), nn.ReLU()).to(device)
head = nn.Linear(64, 3).to(device)
optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()], lr=0.05)
x = torch.randn(1024, 20, device=device)

for step in range(30):
    features = body(x)
    result = ops.objective(head(features), features)
    optimizer.zero_grad()
    result.loss.backward()
    optimizer.step()
    if step in (0, 29):
        print(f"loss at step {step}: {result.loss.item():.5f}")

features = body(x)
entropy = ops.entropy(head(features))
_, is_confident = ops.percentile_threshold(entropy.detach(), 0.7)
_, covariance = ops.masked_moments(features.detach(), is_confident)
eigenvalues, basis = ops.top_eigh(covariance, 5)
variance_floor = 1e-3 * eigenvalues[0] + 1e-12
loss = ops.projected_kl(features, is_confident, basis, variance_floor) + 0.1 * entropy.mean()
print(f"from the single operators: {loss.item():.5f}")
print(f"fused: {ops.objective(head(features), features).loss.item():.5f}")
