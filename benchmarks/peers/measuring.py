"""A graph over cold copies of the data, and the error against float64."""

import math
import statistics
from collections.abc import Callable

import torch

_FLUSH_BYTES = 1 << 29
_MOST_COPIES = 64
_WARM_UPS, _REPEATS = 2, 30

Run = Callable[[], torch.Tensor]


def _median_seconds(runs: list[Run]) -> float:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for run in runs:
            run()
    flush, samples = torch.zeros(_FLUSH_BYTES // 4, device="cuda"), []
    for _ in range(_WARM_UPS + _REPEATS):
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        flush.sum()
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        samples.append(start.elapsed_time(stop) / 1000 / len(runs))
    return statistics.median(samples[_WARM_UPS:])


def measure(
    make_run: Callable[[], Run], bytes_moved: int, expected: torch.Tensor
) -> tuple[float, float]:
    """Gives seconds and relative error. `make_run` copies the data that a run must find cold."""
    runs = [make_run() for _ in range(min(_MOST_COPIES, math.ceil(_FLUSH_BYTES / bytes_moved)))]
    actual = runs[0]().double().reshape(expected.shape)
    return _median_seconds(runs), float((actual - expected).norm() / expected.norm())


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda")
