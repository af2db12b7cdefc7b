"""The cases of the op `gptq` for a codebook, whose columns are rounded eight at a time."""

from collections.abc import Iterator

import numpy as np
from numpy.random import Generator

from dtypesweep.backends.calibration import SPAN, Batch, Columns
from dtypesweep.formats.codebooks import VECTOR, Codebook
from dtypesweep.formats.registry import DType
from dtypesweep.reference import calibration as reference
from dtypesweep.reference.decoders import codebook, signed_sizes
from dtypesweep.verify.case import Arrays, Case, normal
from dtypesweep.verify.operators.stored import dtype_case
from dtypesweep.verify.outputs import GuardedMemory, Output

_MEMBERS, _GROUPS = 2, 3


def cases(dtype: DType) -> Iterator[Case]:
    for span, rows, again in (SPAN, 67, False), (SPAN, 67, True), (3 * VECTOR, 5, True):
        yield dtype_case("gptq", dtype, "channel", span=span, rows=rows, again=again)


def make(case: Case, random: Generator, book: Codebook) -> Arrays:
    span, rows = case.take("span rows")
    arrays = {k: normal(random, _MEMBERS * span, rows) for k in ("weights", "pulls", "errors")}
    # Errors of this size make the old code the better one about as often as not.
    arrays["errors"] /= 3
    arrays["pulls"] /= 4
    sizes = random.uniform(0.7, 1.4, (_MEMBERS * _GROUPS, rows)) / book.table.mean()
    own = random.uniform(1, 3, (_MEMBERS, span, 1)).astype(np.float32) * np.eye(span, dtype="f4")
    groups = random.integers(0, _GROUPS, (_MEMBERS * span // VECTOR, 1), np.int32)
    return arrays | {
        "scales": sizes.astype(np.float32),
        "coupling": (normal(random, _MEMBERS, span, span) / 8 + own).reshape(-1, span),
        "groups": groups.repeat(VECTOR, 0),
        "codes": random.integers(0, 1 << book.code_bits, (len(groups), rows), np.int32),
    }


def run(memory: GuardedMemory, case: Case, arrays: Arrays, book: Codebook) -> list[Output]:
    """Each eight are judged on the errors of those before them, since a tie may fall either way."""
    backend, name, is_first = memory.backend, case.storage.dtype.name, not case.sizes["again"]
    weights, span = arrays["weights"], arrays["coupling"].shape[1]
    shapes = {arrays[k].shape for k in ("weights", "pulls", "errors")}
    fits = shapes == {(_MEMBERS * span, weights.shape[1])} and arrays["codes"].size * VECTOR
    if arrays["groups"].min() < 0 or span > SPAN or span % VECTOR or fits != weights.size:
        raise ValueError("the columns do not fit their coupling")
    groups = arrays["groups"][:, 0] + np.arange(len(weights)) // span * _GROUPS
    scales = arrays["scales"][groups].astype(np.float64)
    given = {k: Batch(memory.input(arrays[k]), _MEMBERS) for k in ("coupling", "scales", "weights")}
    written = {
        k: Batch(memory.state(arrays[k].view("f4")), _MEMBERS) for k in ("pulls", "errors", "codes")
    }
    ids = Batch(backend.upload(arrays["groups"]), _MEMBERS)
    columns = Columns(groups=ids, offsets=None, **given, **written)
    backend.calibration.round_vectors(book, columns, is_first)
    pulls, errors, codes = (backend.read(batch.whole) for batch in written.values())

    codes = codes.view(np.int32)
    is_kept = ((codes == arrays["codes"]) & (not is_first)).repeat(VECTOR, 0)
    values = signed_sizes(name, codes).swapaxes(1, 2).reshape(weights.shape) * scales
    parts = arrays["coupling"], weights, scales, arrays["pulls"], arrays["errors"], errors
    regrets = [
        reference.vector_regrets(codebook(name), book.sign_bits < VECTOR, is_first, *member)
        for member in zip(*(np.split(part, _MEMBERS) for part in parts), strict=True)
    ]
    return [
        Output("loss beyond the best choice's", np.max(regrets).reshape(1, 1), np.zeros((1, 1))),
        Output("errors", errors, np.where(is_kept, arrays["errors"], weights - values)),
        Output("pulls", pulls, np.zeros_like(pulls), exact=True),
    ]
