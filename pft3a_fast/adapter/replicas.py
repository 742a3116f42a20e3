"""Keeps the adapters of several processes identical, without making any output wait for another process.

Replicas work in rounds. Each puts one batch's statistics and gradient into an asynchronous all-reduce, and applies the
sums at its first step after that has finished. All apply the same sums in order, so equal rounds mean equal bits.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist
from torch import Tensor

# Indices into `ReplicaPayload.sums`: the replicas with no batch, with a gradient, and with a finite gradient.
_IDLE_COUNT, _GRADIENT_COUNT, _FINITE_COUNT, _STATISTICS_START = range(4)


class ReplicaPayload(NamedTuple):
    sums: Tensor  # float64: the three counts, then the statistics
    gradient: Tensor  # float32, flat
    # The other fields stay local.
    logits: Tensor
    valid_row_count: Tensor | None
    loss_terms: Tensor | None

    @classmethod
    def pack(
        cls,
        statistics: Tensor,
        gradients: Sequence[Tensor],
        weights: Sequence[Tensor],
        logits: Tensor,
        valid_row_count: Tensor | None = None,
        loss_terms: Tensor | None = None,
    ) -> Self:
        """`gradients` is empty for a batch that has none. This never synchronizes, so that a graph can capture it."""
        sums = torch.cat([statistics.new_zeros(_STATISTICS_START), statistics])
        gradient = sums.new_zeros(sum(weight.numel() for weight in weights), dtype=torch.float32)
        if gradients:
            gradient.copy_(torch.cat([part.flatten() for part in gradients]))
            is_usable = gradient.isfinite().all() & (
                statistics[0] > 0
            )  # one replica's bad row must not stop the others
            gradient.masked_fill_(~is_usable, 0)
            sums[_GRADIENT_COUNT].fill_(1)
            sums[_FINITE_COUNT].copy_(is_usable)
        return cls(sums, gradient, logits, valid_row_count, loss_terms)

    def unpack(self, weights: Sequence[Tensor]) -> tuple[Tensor, list[Tensor], Tensor]:
        """Return the statistics, the mean gradients (NaN if none was finite), and how many replicas sent one."""
        means = (self.gradient / self.sums[_FINITE_COUNT]).split([weight.numel() for weight in weights] or [0])
        gradients = [mean.to(weight).view_as(weight) for mean, weight in zip(means, weights, strict=False)]
        return self.sums[_STATISTICS_START:], gradients, self.sums[_GRADIENT_COUNT]


class Replicas:
    """`apply_payload` takes each round's summed payload."""

    def __init__(self, group: Any, apply_payload: Callable[[ReplicaPayload], None]) -> None:
        if not dist.is_available() or not isinstance(group, dist.ProcessGroup):
            raise ValueError(f"process_group must be a torch.distributed group, got {group!r}")
        self._group = group
        self._apply_payload = apply_payload
        self._payload: ReplicaPayload | None = None  # of the last round
        self._pending_reductions: list[Any] = []  # its all-reduces, until it is applied
        self.diagnostics: dict[str, Any] = {"rounds": 0, "unshared_batches": 0, "lost": None}

    def share_payload(self, payload: ReplicaPayload) -> None:
        if not all(reduction.is_completed() for reduction in self._pending_reductions):
            self.diagnostics["unshared_batches"] += 1
            return
        if summed := self._finish_round():
            self._apply_payload(summed)
        # A graph's next replay overwrites its payload.
        payload = ReplicaPayload._make(None if field is None else field.clone() for field in payload)
        if self.diagnostics["lost"]:
            self._apply_payload(payload)
        else:
            self._start_round(payload)

    def synchronize(self, empty_payload: ReplicaPayload) -> None:
        """Run empty rounds until one in which every replica is idle, as some may be a round ahead."""
        while True:
            if summed := self._finish_round():
                if summed.sums[_IDLE_COUNT] == self._group.size():
                    return
                self._apply_payload(summed)
            if self.diagnostics["lost"]:
                return
            payload = (self._payload or empty_payload)._replace(
                sums=empty_payload.sums.clone(), gradient=empty_payload.gradient.clone(), loss_terms=None
            )
            payload.sums[_IDLE_COUNT] = 1
            self._start_round(payload)

    def _start_round(self, payload: ReplicaPayload) -> None:
        self._payload = payload
        tensors = [tensor for tensor in (payload.sums, payload.gradient) if tensor.numel()]
        try:
            self._pending_reductions = [dist.all_reduce(tensor, group=self._group, async_op=True) for tensor in tensors]
        except (RuntimeError, ValueError) as error:
            self._leave_group(error)

    def _finish_round(self) -> ReplicaPayload | None:
        reductions = self._pending_reductions
        self._pending_reductions = []
        if not reductions:
            return None
        try:
            for reduction in reductions:
                reduction.wait()
        except RuntimeError as error:
            self._leave_group(error)
            return None
        self.diagnostics["rounds"] += 1
        return self._payload

    def _leave_group(self, error: Exception) -> None:
        cause = str(error).splitlines()[0]
        self.diagnostics["lost"] = cause
        warnings.warn(f"PFT3A lost its replicas and now adapts alone: {cause}", RuntimeWarning, stacklevel=2)
