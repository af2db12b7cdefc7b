"""A mixture of experts. Each is mounted in turn, and runs only the tokens that chose it."""

import numpy as np

from dtypesweep.backends.operators import Tensor
from dtypesweep.models.blocks import mlp
from dtypesweep.models.blocks.parts import BlockRun
from dtypesweep.spec.blocks import Experts


def forward(run: BlockRun, block: Experts, x: Tensor, residual: Tensor | None) -> Tensor:
    ops, router = run.ops, run.tensor(f"{block.router}.weight")
    shares = ops.empty(x.shape[0], block.count)
    ops.route(x, router, run.optional(block.correction), block.routing, shares)
    inputs = run.project(x, "fc1_latent_proj") if block.latent else x
    if block.latent or residual is None:
        ops.zero(total := ops.empty(*inputs.shape))
    else:
        total = residual
    chosen, matrices = ops.read(shares) != 0, block.expert.tensors(inputs.shape[1])
    for index in np.flatnonzero(chosen.any(0)).tolist():
        expert = run.within(f"experts.{index}")
        names = [f"{expert.prefix}.{name}" for name in matrices]
        with run.weights.holding(names), ops.scope(varying=True):
            ids = ops.upload(np.flatnonzero(chosen[:, index]).astype(np.int32)[:, None])
            ops.take_rows(inputs, ids, rows := ops.empty(ids.shape[0], inputs.shape[1]))
            y = mlp.forward(expert, block.expert, rows, None)
            ops.add_rows(y, ids, shares[:, index : index + 1], total)
    return run.project(total, "fc2_latent_proj", residual) if block.latent else total
