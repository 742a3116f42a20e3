"""Latency measurement and CUDA graph capture."""

import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

type Clock = Callable[[], float]
type Workload = Callable[[], Any]

_ROUND_COUNT = 4
_MIN_CALLS_PER_ROUND = 2
_CAPTURE_WARMUP_CALLS = 3


@dataclasses.dataclass
class Timing:
    """Latencies in microseconds. A call ends when its result is ready on the caller's stream."""

    calls: int
    best: float
    median: float
    p99: float
    back_to_back: float  # the mean without synchronization between calls, so work queued after the result counts


def synchronize_stream(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def synchronize_device(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _measure_latencies(workload: Workload, device: torch.device, seconds: float, clock: Clock) -> list[float]:
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
    latencies: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(latencies) < _MIN_CALLS_PER_ROUND or time.perf_counter() < deadline:
        synchronize_device(device)
        start = clock()
        workload()
        if stream is not None:
            stream.synchronize()
        latencies.append(clock() - start)
    return latencies


def _time_back_to_back(workload: Workload, device: torch.device, call_count: int) -> float:
    synchronize_device(device)
    start = time.perf_counter()
    for _ in range(call_count):
        workload()
    synchronize_device(device)
    return time.perf_counter() - start


def time_interleaved(
    workloads: Sequence[Workload], device: torch.device, seconds: float, clock: Clock = time.perf_counter
) -> list[Timing]:
    """Time each of `workloads` for about `seconds`, round-robin, so that background load affects all alike."""
    samples: list[list[float]] = [[] for _ in workloads]
    totals = [0.0] * len(workloads)
    for _ in range(_ROUND_COUNT):
        for index, workload in enumerate(workloads):
            latencies = _measure_latencies(workload, device, seconds / _ROUND_COUNT, clock)
            samples[index] += latencies
            if device.type == "cuda":
                totals[index] += _time_back_to_back(workload, device, len(latencies))
            else:
                totals[index] += sum(latencies)
    timings = []
    for latencies, total in zip(samples, totals, strict=True):
        best, median, p99 = (1e6 * np.percentile(latencies, [0, 50, 99])).tolist()
        timings.append(Timing(len(latencies), best, median, p99, 1e6 * total / len(latencies)))
    return timings


@functools.cache
def get_capture_stream(device_index: int) -> torch.cuda.Stream:
    """Return the stream of all captures. cuBLAS would allocate another workspace for each further stream."""
    return torch.cuda.Stream(device_index)


def capture_graph[Result](workload: Callable[[], Result]) -> Callable[[], Result]:
    """Warm up `workload`, capture it in a CUDA graph, and return the replay. Every replay returns the same tensors."""
    stream = get_capture_stream(torch.cuda.current_device())
    graph = torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(_CAPTURE_WARMUP_CALLS):
            workload()
    with torch.cuda.graph(graph, stream=stream):  # synchronizes the device on entry
        result = workload()

    def replay_graph(_input_owner: Workload = workload) -> Result:  # the default keeps the input tensors alive
        graph.replay()
        return result

    return replay_graph
