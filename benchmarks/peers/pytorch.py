"""PyTorch's float32 linear, with TF32 off."""

import torch

from peers.measuring import Run, measure, normal


def linear(tokens: int, rows: int, columns: int) -> tuple[float, float]:
    torch.backends.cuda.matmul.allow_tf32 = False
    x, weight = normal(tokens, columns), normal(rows, columns)

    def make_run() -> Run:
        own = weight.clone()
        return lambda: torch.nn.functional.linear(x, own)

    moved = 4 * (rows * columns + tokens * (rows + columns))
    return measure(make_run, moved, x.double() @ weight.double().T)
