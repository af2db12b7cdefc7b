"""Reads AMD's code objects."""

import re
import subprocess
from collections import deque

_INSTRUCTION = re.compile(r"^\s+(\S.*?)\s*// ([0-9A-F]{12}):[^<\n]*(?:<\w+\+0x(\w+)>)?$", re.M)
_LOAD = re.compile(r"(global|flat|buffer)_load")
_WAIT = re.compile(r"s_wait(?:cnt.*vmcnt\(|_loadcnt )(\w+)|s_wait_loadcnt_dscnt (\w+)")


def main_loop(objdump, code_object):
    """Gives the instructions of the loop with most arithmetic, in a program of one kernel."""
    text = subprocess.check_output([objdump, "-d", code_object], text=True)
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
