"""Under the simulator: prints what overlaps the loads of linear_vector, in AMD's machine code.

Arguments: the target and the dtypes.
"""

import json
import os
import re
import subprocess
import sys
from collections import deque
from contextlib import closing

from dtypesweep.backends.gpu import linear_plans
from dtypesweep.backends.gpu.compiler import Compiler
from dtypesweep.backends.gpu.layout import Tiling
from dtypesweep.backends.gpu.rocm import RocmDriver, amd_target
from dtypesweep.formats.registry import select_dtypes
from dtypesweep.formats.storage import Storage

_INSTRUCTION = re.compile(r"^\s+(\S.*?)\s*// ([0-9A-F]{12}):[^<\n]*(?:<\w+\+0x(\w+)>)?$", re.M)
_LOAD = re.compile(r"(global|flat|buffer)_load")
_WAIT = re.compile(r"s_wait(?:cnt.*vmcnt\(|_loadcnt )(\w+)|s_wait_loadcnt_dscnt (\w+)")


def main_loop(code_object):
    """Gives the instructions of the loop with most arithmetic, in a program of one kernel."""
    objdump = os.path.realpath(f"{os.environ['HIPSIM_BUILD']}/llvm") + "/llvm-objdump"
    text = subprocess.check_output([objdump, "-d", "-"], input=code_object).decode()
    lines = _INSTRUCTION.findall(text)
    offsets = {
        int(address, 16) - int(lines[0][1], 16): i for i, (_, address, _) in enumerate(lines)
    }
    instructions = [instruction for instruction, _, _ in lines]
    jumps = ((offsets[int(to, 16)], i) for i, (_, _, to) in enumerate(lines) if to)
    loops = [instructions[start : end + 1] for start, end in jumps if start <= end]
    return max(loops, key=lambda loop: (sum("_f32" in line for line in loop), len(loop)))


def vector_count(instructions):
    return sum(line.startswith("v_") for line in instructions)


def _loads_left(line):
    """Gives the loads that may still be in flight after this instruction, if it waits for any."""
    if not (wait := _WAIT.match(line)):
        return None
    return int(wait[1], 0) if wait[1] else int(wait[2], 0) >> 8


def overlaps(loop):
    """For each load of a loop, counts the vector instructions that run before it is waited for."""
    in_flight, counts, done = deque(), [], 0
    for line in loop * 3:
        done += line.startswith("v_")
        if _LOAD.match(line):
            in_flight.append(done)
        if (left := _loads_left(line)) is not None:
            while len(in_flight) > left:
                counts.append(done - in_flight.popleft())
    return counts


def main(arch, dtypes):
    target, programs, found = amd_target(arch), {}, {}
    with closing(Compiler(RocmDriver(), target)) as compiler:
        for dtype in select_dtypes(dtypes):
            tiling = Tiling(Storage.of(dtype, "group:128"), 65536, 4096)
            plan = linear_plans.linear(linear_plans.Product(tiling, 1), "portable", target, 304)
            compiler.begin(plan.program)
            programs[dtype.name] = plan.program
        for name, program in programs.items():
            loop = main_loop(compiler.get(program).code)
            found[name] = {"loop": vector_count(loop), "overlap": min(overlaps(loop))}
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
