"""A mixture of experts: all at once if they are mounted together, and else one at a time."""

from dataclasses import dataclass

import numpy as np

from dtypesweep.backends.operators import Choices, Tensor
from dtypesweep.models.blocks import mlp
from dtypesweep.models.blocks.parts import BlockRun
from dtypesweep.parallel import spans
from dtypesweep.spec.blocks import Experts


@dataclass(frozen=True, kw_only=True)
class _EveryExpert(BlockRun):
    """Its projections give a row for each pair of a token and an expert."""

    experts: Tensor

    def project(self, x: Tensor, name: str, residual: Tensor | None = None) -> Tensor:
        stacks = self.weights.stacks[f"{self.prefix}.{name}.weight"]
        outputs = self.architecture.tensors[stacks[0][0]].shape[0]
        out = self.ops.empty(self.experts.shape[0], outputs)
        for example, stack in stacks:
            inputs = self.weights.rounded_inputs(self.ops, x, example)
            self.ops.linear_by_expert(inputs, stack, self.experts, out)
        return out


def _add_together(
    run: BlockRun,
    block: Experts,
    x: Tensor,
    choices: Choices[Tensor],
    start: Tensor | None,
    total: Tensor,
) -> None:
    ops, chosen, prefix = run.ops, block.routing.chosen, f"{run.prefix}.experts.*"
    shapes = (spec.shape for spec in block.expert.tensors(x.shape[1]).values() if spec.swept)
    # Each matrix's outputs, and its inputs as they are rounded and then split into terms.
    token_bytes = chosen * sum(4 * outputs + 10 * inputs for outputs, inputs in shapes)
    at_once = max(1, run.weights.backend.expert_activation_bytes // token_bytes)
    for tokens in spans(x.shape[0], at_once):
        pairs = slice(tokens.start * chosen, tokens.stop * chosen)
        own = Choices(choices.shares[tokens, :], choices.experts[pairs, :])
        with ops.scope():
            every = _EveryExpert(ops, run.weights, prefix, experts=own.experts)
            y = mlp.forward(every, block.expert, x[tokens, :], None)
            ops.add_experts(y, own, None if start is None else start[tokens, :], total[tokens, :])


def _add_in_turn(run: BlockRun, block: Experts, x: Tensor, shares: Tensor, total: Tensor) -> None:
    ops = run.ops
    chosen, matrices = ops.read(shares) != 0, block.expert.tensors(x.shape[1])
    for index in np.flatnonzero(chosen.any(0)).tolist():
        expert = run.within(f"experts.{index}")
        names = [f"{expert.prefix}.{name}" for name in matrices]
        with run.weights.holding(names), ops.scope(varying=True):
            ids = ops.upload(np.flatnonzero(chosen[:, index]).astype(np.int32)[:, None])
            ops.take_rows(x, ids, rows := ops.empty(ids.shape[0], x.shape[1]))
            y = mlp.forward(expert, block.expert, rows, None)
            ops.add_rows(y, ids, shares[:, index : index + 1], total)


def forward(run: BlockRun, block: Experts, x: Tensor, residual: Tensor | None) -> Tensor:
    ops, router, tokens = run.ops, run.tensor(f"{block.router}.weight"), x.shape[0]
    choices = Choices(ops.empty(tokens, block.count), ops.empty(tokens * block.routing.chosen, 1))
    ops.route(x, router, run.optional(block.correction), block.routing, choices)
    inputs = run.project(x, "fc1_latent_proj") if block.latent else x
    start = None if block.latent else residual
    total = ops.empty(*inputs.shape) if start is None else start
    if run.weights.stacks and ops.takes_stacks:
        _add_together(run, block, inputs, choices, start, total)
    else:
        if start is None:
            ops.zero(total)
        _add_in_turn(run, block, inputs, choices.shares, total)
    return run.project(total, "fc2_latent_proj", residual) if block.latent else total
