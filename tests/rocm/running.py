"""Runs the command under the simulator. Keywords are environment variables."""

import json

from tests.helpers import command, copy_product
from tests.hipsim.launcher import environment


def simulated(arch, *arguments, **settings):
    base = environment(arch, **{name: str(value) for name, value in settings.items()})
    return command(*arguments, base=base, env={"CUDA_VISIBLE_DEVICES": ""})


def on_rocm(arch, *arguments, **settings):
    options = "--backend", "rocm", "--require-gpu", "--format", "json"
    run = simulated(arch, *arguments, *options, **settings)
    assert run.code == 0, run.err + "".join(
        f"\n{row}" for row in json.loads(run.out or '{"results": []}')["results"] if row["message"]
    )
    assert "simulator" in run.json["device"]["name"]
    return run.json


def with_a_changed_kernel(folder, name, right, wrong):
    (kernel,) = (copy_product(folder) / "kernels").rglob(name)
    assert kernel.read_text().count(right) == 1
    kernel.write_text(kernel.read_text().replace(right, wrong))
    return folder
