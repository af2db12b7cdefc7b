"""The Mamba-2 block."""

from dtypesweep.backends.operators import Scan, Tensor
from dtypesweep.models.blocks.parts import BlockRun, split_columns
from dtypesweep.spec.blocks import Mamba2


def _project_and_convolve(run: BlockRun, block: Mamba2, x: Tensor) -> tuple[Tensor, Tensor]:
    if all(factor == 1 for factor in block.factors):
        return run.project_and_convolve(x, block.inner, block.conv_channels)
    projected = run.project(x, "in_proj")
    parts = split_columns(projected, *block.part_widths)
    for part, factor in zip(parts, block.factors, strict=True):
        if factor != 1:
            run.ops.scale_add(part, factor, None, part)
    return projected, run.convolve(projected[:, block.inner : block.inner + block.conv_channels])


def forward(run: BlockRun, block: Mamba2, x: Tensor, residual: Tensor | None) -> Tensor:
    projected, convolved = _project_and_convolve(run, block, x)
    gate, _, delta = split_columns(projected, block.inner, block.conv_channels, block.heads)
    u, b, c = split_columns(convolved, *block.part_widths[1:4])
    a_log, skip, bias = map(run.tensor, ("A_log", "D", "dt_bias"))
    early_gate, late_gate = (None, gate) if block.norm == "before_gate" else (gate, None)
    state = run.state["scan"]
    y = run.scan(Scan(u, delta, a_log, b, c, state, skip, bias, early_gate, block.delta_limit))
    if block.norm:
        weight, epsilon = run.tensor("norm.weight"), run.architecture.epsilon
        run.ops.rmsnorm(y, weight, y, epsilon, block.groups, late_gate)
    return run.project(y, "out_proj", residual)
