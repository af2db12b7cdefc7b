"""Under the simulator: plants one bug in a kernel, and prints the first check that notices it.

Arguments: the file of kernels/, the text to replace, its replacement, the dtype and the op.
"""

import sys

from dtypesweep.backends.gpu import source
from dtypesweep.backends.select import BackendRequest
from dtypesweep.commands.check import suite
from dtypesweep.commands.check.records import CheckRequest
from dtypesweep.formats.registry import select_dtypes


def main(file, right, wrong, dtype, op):
    expanded = source._expanded

    def mutated(name, vendor):
        text = expanded(name, vendor)
        return text.replace(right, wrong) if name.endswith(f"/{file}") else text

    def stop_at_a_failure(row):
        if row.status != "pass":
            print(f"{row.status}: {row.name}: {row.message}")
            sys.exit()

    assert next(source.KERNEL_FOLDER.rglob(file)).read_text().count(right) == 1
    source._expanded = mutated
    # Only what runs before the first failure is worth compiling.
    suite.shapes_of = lambda jobs: []
    jobs = suite.select(select_dtypes(dtype), [op])
    suite.run_checks(CheckRequest(jobs, BackendRequest("rocm"), 1), stop_at_a_failure)


if __name__ == "__main__":
    main(*sys.argv[1:])
