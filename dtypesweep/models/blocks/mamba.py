"""The Mamba block, which FalconMamba and Jamba give a norm on δ, B and C."""

from dtypesweep.backends.operators import Scan, Tensor
from dtypesweep.models.blocks.parts import BlockRun, split_columns
from dtypesweep.spec.blocks import Mamba


def forward(run: BlockRun, block: Mamba, x: Tensor, residual: Tensor | None) -> Tensor:
    projected, u = run.project_and_convolve(x, 0, block.inner)
    gate = projected[:, block.inner :]
    delta, b, c = split_columns(run.project(u, "x_proj"), block.rank, block.states, block.states)
    if block.selection_norm:
        for name, part in ("dt", delta), ("b", b), ("c", c):
            weight = run.optional(f"{name}_layernorm.weight")
            run.ops.rmsnorm(part, weight, part, run.architecture.mixer_epsilon)
    steps, a_log, skip = run.ops.empty(*u.shape), run.tensor("A_log"), run.tensor("D")
    y = run.project_and_scan(delta, Scan(u, steps, a_log, b, c, run.state["scan"], skip, gate=gate))
    return run.project(y, "out_proj", residual)
