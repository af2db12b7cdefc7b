"""The products of all of a layer's experts at once, and the sum of their outputs."""

from collections.abc import Iterator

import numpy as np
from numpy.random import Generator

from dtypesweep.arrays import Array
from dtypesweep.backends.operators import Choices, ExpertStack, Matrix, Tensor
from dtypesweep.backends.shapes import LinearShape, Shape
from dtypesweep.backends.vendors import KERNEL_SETS
from dtypesweep.formats.codec import Encoded
from dtypesweep.formats.registry import DType
from dtypesweep.formats.storage import Storage
from dtypesweep.reference import operators as reference
from dtypesweep.verify.case import Arrays, Case, normal
from dtypesweep.verify.expected import reference_decode, reference_rows
from dtypesweep.verify.operator import Operator
from dtypesweep.verify.operators.elementwise import added
from dtypesweep.verify.operators.stored import dtype_case, encoded_of, encoded_weights
from dtypesweep.verify.outputs import GuardedMemory, Output
from dtypesweep.verify.sampler import Sampler

# (count, length) of the stretches that are sampled. Each pair may cost another expert's rows.
_PAIR_SAMPLE = 2, 3
_ROW_SAMPLE = 2, 32
_COUNT = 5
# (kernels, tokens, chosen, rows, columns), which reach each kernel that takes experts.
_SHAPES = (
    ("portable", 1, 3, 70, 1100),
    ("portable", 27, 2, 131, 300),
    ("matrix", 13, 3, 67, 300),
    ("matrix", 93, 2, 261, 161),
)
# Of a published model's decoding, a batch and prefill.
_PUBLISHED_PAIRS = 6, 768, 12288


def verify_linear(
    sample: Sampler, x: Tensor, stack: ExpertStack[Tensor, Matrix], experts: Tensor, out: Tensor
) -> Iterator[Output]:
    (count, outputs), chosen = out.shape, sample.read(experts).view(np.int32)[:, 0]
    own = np.flatnonzero([stack.matrices[expert] is not None for expert in chosen])
    pairs = own[np.r_[tuple(sample.runs(len(own), _PAIR_SAMPLE))]]
    runs = sample.runs(outputs, _ROW_SAMPLE)
    rows = np.r_[tuple(runs)]
    inputs = sample.rows(x, pairs // (count // x.shape[0]))
    sample.backend.linear_by_expert(x, stack, experts, out)
    actual = sample.rows(out, pairs)[:, rows]
    for expert in np.unique(chosen[pairs]).tolist():
        matrix, bias = stack.matrices[expert], sample.optional(stack.biases[expert])
        assert matrix is not None
        stored, its = sample.stored(matrix), chosen[pairs] == expert
        weights, bias = reference_rows(stored, runs), None if bias is None else bias[:, rows]
        expected = reference.linear(inputs[its], weights, bias)
        yield Output(f"by {stored.master.name}", actual[its], expected)


def verify_sum(
    sample: Sampler, x: Tensor, choices: Choices[Tensor], residual: Tensor | None, out: Tensor
) -> Iterator[Output]:
    chosen, additions = x.shape[0] // out.shape[0], []
    for tokens in sample.token_runs(out):
        pairs = slice(tokens.start * chosen, tokens.stop * chosen)
        experts = sample.read(choices.experts, pairs).view(np.int32).reshape(-1, chosen)
        shares = np.take_along_axis(sample.read(choices.shares, tokens), experts, 1)
        rows = reference.wide(sample.read(x, pairs)).reshape(len(shares), chosen, -1)
        additions.append((shares[..., None] * rows).sum(1))
    addition = np.vstack(additions)
    before = np.zeros_like(addition) if residual is None else sample.tokens(residual)
    sample.backend.add_experts(x, choices, residual, out)
    yield added(sample.tokens(out), before, addition)


def _cases(dtype: DType, first: bool) -> Iterator[Case]:
    # Decoding is the same with experts, so other dtypes need only show that their scales are found.
    for kernels, tokens, chosen, rows, columns in _SHAPES if first else _SHAPES[::3]:
        sizes = {"tokens": tokens, "chosen": chosen, "rows": rows, "columns": columns}
        yield dtype_case("experts", dtype, "group:128", kernels, **sizes)


def _make(case: Case, random: Generator) -> Arrays:
    tokens, chosen, rows, columns = case.take("tokens chosen rows columns")
    # Experts get uneven loads, and the last gets none.
    merits = random.random((tokens, _COUNT - 1)) * np.arange(1, _COUNT)
    arrays = {
        "experts": np.argsort(-merits)[:, :chosen].astype(np.int32).reshape(-1, 1),
        "shares": normal(random, tokens, _COUNT),
        "tokens": normal(random, tokens, columns),
        "pairs": normal(random, tokens * chosen, columns),
        "biases": normal(random, _COUNT, rows),
    }
    for index in range(_COUNT):
        arrays |= {f"{k}.{index}": v for k, v in encoded_weights(case, random).items()}
    return arrays


def _weights(case: Case, arrays: Arrays, index: int) -> Encoded:
    suffix = f".{index}"
    return encoded_of(case, {name.removesuffix(suffix): array for name, array in arrays.items()})


def _run(memory: GuardedMemory, case: Case, arrays: Arrays) -> list[Output]:
    backend, chosen, biases = memory.backend, arrays["experts"][:, 0], arrays["biases"]
    weights = [_weights(case, arrays, index) for index in range(len(biases))]
    decoded = np.stack([*map(reference_decode, weights)])
    matrices, experts = [*map(backend.load, weights)], memory.input(chosen[:, None].view("f4"))
    shares = np.broadcast_to(arrays["shares"], (len(arrays["tokens"]), len(biases)))
    if chosen.min() < 0 or len(chosen) % len(shares):
        raise ValueError("the experts are not a whole number of choices for each token")

    def product(name: str, taken: Array, with_biases: bool) -> Output:
        """The pairs of experts that are not `taken` must stay as they were."""
        inputs = arrays[name].repeat(len(chosen) // len(arrays[name]), 0)
        expected = np.einsum("pc,prc->pr", reference.wide(inputs), decoded[chosen])
        expected = np.where(taken[chosen, None], expected + with_biases * biases[chosen], 1.0)
        own = [
            matrix if is_taken else None for matrix, is_taken in zip(matrices, taken, strict=True)
        ]
        stack = backend.stack(own, [memory.input(b[None]) if with_biases else None for b in biases])
        out = memory.state(np.ones(expected.shape))
        backend.linear_by_expert(memory.input(arrays[name]), stack, experts, out)
        return Output(f"out from {name}", backend.read(out), expected, each_row=True)

    indices = np.arange(len(biases))
    outputs = [product("tokens", indices >= 0, False), product("pairs", indices != 2, True)]
    choices, total = Choices(memory.input(shares), experts), memory.state(arrays["tokens"])
    sample, pairs = Sampler(backend, whole=True), memory.input(arrays["pairs"])
    outputs += verify_sum(sample, pairs, choices, None, memory.output(*total.shape))
    return [*outputs, *verify_sum(sample, pairs, choices, total, total)]


def _shapes(case: Case) -> list[Shape]:
    tokens, chosen, rows, columns = case.take("tokens chosen rows columns")
    return [LinearShape(case.storage, tokens * chosen, rows, columns, case.kernels, 0, _COUNT)]


def _published(storage: Storage) -> list[Shape]:
    return [
        LinearShape(storage, pairs, 1024, 1536, kernels, experts=64)
        for kernels in KERNEL_SETS
        for pairs in _PUBLISHED_PAIRS
    ]


OPERATOR = Operator(
    name="experts",
    verifiers={
        "linear_by_expert": ("experts' linear", verify_linear),
        "add_experts": ("experts' sum", verify_sum),
    },
    make=_make,
    run=_run,
    dtype_cases=_cases,
    rare_shapes=_published,
    case_shapes=_shapes,
)
