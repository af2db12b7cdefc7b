"""Under the simulator: plants one bug in a kernel, and prints the first check that notices it.

Arguments: the file of kernels/, the text to replace, its replacement, the dtype and the op.
"""

import sys

from dtypesweep.backends.gpu import source
from dtypesweep.backends.select import Choice
from dtypesweep.formats.registry import select_dtypes
from dtypesweep.jobs.check import suite
from dtypesweep.jobs.check.records import CheckRequest


def main(file, right, wrong, dtype, op):
    expanded = source._expanded

    def mutated(name):
        return expanded(name).replace(right, wrong) if name == file else expanded(name)

    def stop_at_a_failure(row):
        if row.status != "pass":
            print(f"{row.status}: {row.name}: {row.message}")
            sys.exit()

    assert (source.KERNEL_FOLDER / file).read_text().count(right) == 1
    source._expanded = mutated
    # Only what runs before the first failure is worth compiling.
    suite.compile_ahead = lambda *_: None
    jobs = suite.select(select_dtypes(dtype), [op])
    suite.run_checks(CheckRequest(jobs, Choice("rocm"), 1), stop_at_a_failure)


if __name__ == "__main__":
    main(*sys.argv[1:])
