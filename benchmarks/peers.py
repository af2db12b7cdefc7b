"""PyTorch's linears, timed as `dtypesweep bench` times ours: a graph over cold weights."""

import math
import statistics
from collections.abc import Callable

import torch

_FLUSH_BYTES = 1 << 29
_REPEATS = 30
_GROUP = 128

Run = Callable[[], object]


def _median_seconds(make_run: Callable[[], Run], bytes_moved: int) -> float:
    runs = [make_run() for _ in range(math.ceil(_FLUSH_BYTES / bytes_moved))]
    runs[0]()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for run in runs:
            run()
    flush, samples = torch.zeros(_FLUSH_BYTES // 4, device="cuda"), []
    for _ in range(2 + _REPEATS):
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        flush.sum()
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        samples.append(start.elapsed_time(stop) / 1000 / len(runs))
    return statistics.median(samples[2:])


def float32_linear(tokens: int, rows: int, columns: int) -> float:
    torch.backends.cuda.matmul.allow_tf32 = False
    x = torch.randn(tokens, columns, device="cuda")

    def make_run() -> Run:
        weight = torch.randn(rows, columns, device="cuda")
        return lambda: torch.nn.functional.linear(x, weight)

    return _median_seconds(make_run, 4 * (rows * columns + tokens * (rows + columns)))


def int4_linear(tokens: int, rows: int, columns: int) -> float:
    """With bfloat16 activations, since it takes no others."""
    x = torch.randn(tokens, columns, device="cuda", dtype=torch.bfloat16)

    def make_run() -> Run:
        codes = torch.randint(0, 256, (rows, columns // 2), device="cuda", dtype=torch.uint8)
        weight = torch._convert_weight_to_int4pack(codes, 8)
        scales = torch.randn(columns // _GROUP, rows, 2, device="cuda", dtype=torch.bfloat16)
        return lambda: torch._weight_int4pack_mm(x, weight, _GROUP, scales)

    return _median_seconds(make_run, rows * columns // 2)
