"""A batch's inputs concatenated into one matrix, which is how the correction and the repair see them."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Self

import torch
from torch import Tensor

from pft3a_fast.wrapper.inputs import Batch


@dataclasses.dataclass(init=False)
class ColumnLayout:
    """Which columns each input fills. `inputs` is JSON-serializable."""

    inputs: list[tuple[str, tuple[int, ...], bool]]  # name, shape of one row, and whether it holds integer codes

    def __init__(self, inputs: Iterable[tuple[str, Sequence[int], bool]]) -> None:
        self.inputs = [(name, tuple(shape), is_code) for name, shape, is_code in inputs]
        self.column_slices: dict[str, slice] = {}  # by input name
        self.column_count = 0
        for name, shape, _ in self.inputs:
            start = self.column_count
            self.column_count += math.prod(shape)
            self.column_slices[name] = slice(start, self.column_count)
        is_single_matrix = len(self.inputs) == 1 and len(self.inputs[0][1]) == 1
        self._single_matrix_name = self.inputs[0][0] if is_single_matrix else ""

    @classmethod
    def from_batch(cls, batch: Batch) -> Self:
        """Order the floating-point inputs before the integer and boolean ones."""
        inputs = [
            (name, tensor.shape[1:], not tensor.is_floating_point())
            for name, tensor in batch.tensors.items()
            if tensor.shape[1:].numel() and not (tensor.is_complex() or tensor.is_quantized)
        ]
        return cls(sorted(inputs, key=lambda entry: entry[2]))

    @property
    def codes(self) -> Tensor:
        """Whether each column holds integer codes: bool [column_count], on the CPU."""
        flags = [is_code for _, shape, is_code in self.inputs for _ in range(math.prod(shape))]
        return torch.tensor(flags, dtype=torch.bool, device="cpu")

    @property
    def names(self) -> list[str]:
        if self._single_matrix_name:
            return [f"column {index}" for index in range(self.column_count)]
        return [
            f"{name} column {index}" if shape else name
            for name, shape, _ in self.inputs
            for index in range(math.prod(shape))
        ]

    def read_columns(self, batch: Batch) -> Tensor:
        """Return contiguous [n, column_count], in float32 or an input's float64. A missing or resized input is NaN."""
        tensor = batch.tensors.get(self._single_matrix_name)
        if (
            tensor is not None
            and tensor.dtype is torch.float32
            and tensor.shape == (batch.row_count, self.column_count)
        ):
            return (tensor.detach() if tensor.requires_grad else tensor).contiguous()
        device = batch.device
        has_float64 = any(tensor.dtype is torch.float64 for tensor in batch.tensors.values())
        dtype = torch.float64 if has_float64 else torch.float32
        parts = []
        for name, shape, _ in self.inputs:
            tensor = batch.tensors.get(name)
            width = math.prod(shape)
            if tensor is None or math.prod(tensor.shape[1:]) != width:
                tensor = torch.full((batch.row_count, width), math.nan, dtype=dtype, device=device)
            parts.append(tensor.detach().reshape(-1, width).to(device, dtype))
        if not parts:
            return torch.empty(batch.row_count, 0, dtype=dtype, device=device)
        return parts[0].contiguous() if len(parts) == 1 else torch.cat(parts, 1)

    def write_columns(self, batch: Batch, columns: Tensor) -> Batch:
        """Return `batch` with its floating-point inputs taken from `columns` [n, column_count]."""
        tensors = dict(batch.tensors)
        for name, shape, is_code in self.inputs:
            tensor = tensors.get(name)
            width = math.prod(shape)
            if not is_code and tensor is not None and tensor.is_floating_point() and tensor.shape[1:].numel() == width:
                part = columns if width == self.column_count else columns[:, self.column_slices[name]]
                tensors[name] = part.reshape_as(tensor).to(tensor.device, tensor.dtype)
        return dataclasses.replace(batch, tensors=tensors)
