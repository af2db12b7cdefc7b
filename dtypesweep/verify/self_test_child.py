"""python -m dtypesweep.verify.self_test_child VENDOR DEVICE prints the self-test's verdict."""

import json
import os
import sys

from dtypesweep.backends.vendors import prepare_process
from dtypesweep.errors import DtypesweepError

# (dtype, scale, tokens, rows, columns). Between them they take each matrix instruction, both sizes
# of block, each form of weights, float16's subnormals, and a row long enough to show a bias.
_LINEARS = (
    ("int4", "group:128", 65, 70, 300),
    ("q4_k", "group:32", 17, 40, 512),
    ("q8_0", "group:32", 3, 16, 8192),
    ("q4_1", "group:32", 5, 20, 256),
    ("float32", None, 33, 31, 200),
    ("uint4", "group:48", 1, 1029, 200),
)
_SCAN = {"sequences": 1, "length": 67, "channels": 20, "heads": 1, "groups": 1, "states": 128}
_SCAN |= {"mamba2": True}


def _first_failure(vendor: str, device: int) -> str:
    import numpy as np

    from dtypesweep.backends.select import open_named
    from dtypesweep.verify.case import Case
    from dtypesweep.verify.operators import OPERATORS
    from dtypesweep.verify.outputs import GuardedMemory

    cases = [
        Case(
            "linear",
            {"tokens": tokens, "rows": rows, "columns": columns, "range": True},
            dtype,
            scale,
        )
        for dtype, scale, tokens, rows, columns in _LINEARS
    ]
    cases += [Case("scan", _SCAN), Case("delta", _SCAN | {"delta_rule": True})]
    cases.append(Case("coarse_gram", {"tokens": 37, "rows": 65, "columns": 130}))
    with open_named(vendor, device, "matrix") as backend:
        backend.expect(shape for case in cases for shape in OPERATORS[case.op].shapes_of(case))
        for case in cases:
            operator, memory = OPERATORS[case.op], GuardedMemory(backend)
            inputs = operator.make(case, np.random.default_rng(0))
            for output in operator.run(memory, case, inputs) + memory.margins():
                error, bad_index = output.judge()
                if bad_index is not None:
                    return f"error {error:.3g} in `{case.name}`"
    return ""


def _main(vendor: str, device: str) -> None:
    # Whatever the runtime prints must stay out of the reply, which is the last line.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    prepare_process()
    try:
        reply = {"failure": _first_failure(vendor, int(device))}
    except DtypesweepError as error:
        reply = {"error": str(error)}
    with replies:
        replies.write(f"\n{json.dumps(reply)}")


if __name__ == "__main__":
    _main(*sys.argv[1:])
