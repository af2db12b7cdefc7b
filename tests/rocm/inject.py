"""Under the simulator: fails the first, middle and last call of each function that a command uses.

Prints the names of the functions that it tried.
"""

import contextlib
import io

from dtypesweep.cli.main import main
from dtypesweep.commands.check import command as check_command
from dtypesweep.commands.check import suite
from tests.hipsim import control

COMMANDS = (
    "--dtype int4",
    "check --op graph,vendor --iterations 1",
)
# The simulator keeps no time, so these are reached by the warm-ups and no more.
TIMED = "bench --op linear --shape 8x32 --dtype int4"


def run(command):
    output, code = io.StringIO(), 0
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        try:
            main([*command.split(), "--backend", "rocm"])
        except SystemExit as stop:
            code = stop.code
    return code, output.getvalue()


def try_each_call(command, tried):
    control.reset()
    assert run(command)[0] == 0
    counts = {name: count for name, count in control.report()["calls"].items() if count}
    for name in sorted(counts.keys() - tried):
        for nth in {1, (counts[name] + 1) // 2, counts[name]}:
            control.reset()
            control.fail(name, nth)
            code, output = run(command)
            context = name, nth, output
            assert code == 1, context
            assert f"{name.removesuffix('R0600')} failed" in output, context
            assert "SKIP" not in output, context
            assert not control.leaks(), (control.leaks(), *context)
    return counts.keys()


if __name__ == "__main__":
    # hipBLASLt's calls can be steered only if they are made in this process.
    check_command.run_checks = lambda request, on_row, **_: suite.run_checks(request, on_row)
    tried = set()
    for command in COMMANDS:
        tried |= try_each_call(command, set())
    print(*sorted(tried | try_each_call(TIMED, tried)))
