import functools
import importlib.util

import pytest

from dtypesweep.backends.gpu.driver import driver_class
from dtypesweep.errors import BackendUnavailable
from tests.helpers import LLAMA_CPP, Finished
from tests.hipsim.launcher import CURRENT_LLVM, NO_TOOLCHAIN, find_toolchain


@functools.cache
def real_gpu():
    for vendor in ("rocm", "cuda"):
        try:
            driver = driver_class(vendor)()
            if driver.device_count() and "simulator" not in driver.device(0).name:
                return vendor
        except BackendUnavailable:
            continue
    return None


def _installed(*modules):
    return all(importlib.util.find_spec(module) for module in modules)


NEEDS = {
    "toolchain": (find_toolchain, NO_TOOLCHAIN),
    "current_llvm": ((CURRENT_LLVM / "clang").exists, "run scripts/get-current-llvm"),
    "llama_cpp": (
        lambda: all(folder.exists() for folder in LLAMA_CPP.values()),
        "run scripts/get-llama and scripts/get-current-llama",
    ),
    "transformers": (lambda: _installed("torch", "transformers"), "install torch and transformers"),
    "nvrtc": (lambda: _installed("cuda"), "install the `cuda` extra"),
    "gpu": (real_gpu, "there is no GPU"),
    "hub": (lambda: False, "pass --require hub to download a model"),
    "rebuilds": (lambda: False, "pass --require rebuilds, which takes a minute or two"),
}
# Any machine could run these, and only `--require` makes it.
ON_REQUEST = "hub", "rebuilds"


def pytest_addoption(parser):
    parser.addoption("--require", action="append", default=[], choices=NEEDS, help="never skip")
    parser.addoption("--everything", action="store_true", help="every dtype on every target")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    for marker, (is_met, reason) in NEEDS.items():
        required = marker in item.config.getoption("require")
        if item.get_closest_marker(marker) and not (
            is_met() or (required and marker in ON_REQUEST)
        ):
            (pytest.fail if required else pytest.skip)(reason)


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def backend(request):
    """The CPU, and this machine's GPU."""
    return "cpu" if request.param == "cpu" else real_gpu()


@pytest.fixture
def brief_calibration(monkeypatch):
    """Calibrates on 16 windows, and scores a sample of 2, where the product takes 512 and 32."""
    monkeypatch.setattr("dtypesweep.inputs.calibration._LEAST_TOKENS", 2048)
    monkeypatch.setattr("dtypesweep.inputs.calibration._TOKENS_PER_INPUT", 0)
    monkeypatch.setattr("dtypesweep.inputs.calibration._MOST_CARRYING_TOKENS", 0)
    monkeypatch.setattr("dtypesweep.rounding.retries._MOST_TRIES", 1)
    monkeypatch.setattr("dtypesweep.rounding.probes._PROBE_WINDOWS", 2)
    monkeypatch.setattr("dtypesweep.commands.quantize.quantizer._SCORED_SAMPLE_TOKENS", 256)


@pytest.fixture
def gpu():
    return real_gpu()


@pytest.fixture
def cli(capsys):
    """Runs the command in this process."""
    from dtypesweep.cli.main import main

    def run(*arguments):
        code = 0
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as stop:
            code = stop.code
        return Finished(code, *capsys.readouterr())

    return run
