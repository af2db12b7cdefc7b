"""Faults in the product's own decoding, wiring and sampling, which no backend is to blame for."""

from dataclasses import replace

import numpy as np
import pytest

from dtypesweep import sweep
from dtypesweep.backends.cpu.backend import CpuBackend
from dtypesweep.backends.cpu.compiled import CompiledBackend
from dtypesweep.backends.operators import Scan
from dtypesweep.formats import codec
from dtypesweep.formats.codec import ArraySource
from dtypesweep.models.blocks import mamba, mamba2
from dtypesweep.spec.types import PRESETS
from dtypesweep.spec.types.mamba import preset
from dtypesweep.verify import sample
from tests.helpers import CHECKPOINTS, MAMBA, copy_checkpoint, edit_tensors


@pytest.fixture
def sampled(monkeypatch):
    """Verifies these small models as sparsely as a large one."""
    monkeypatch.setattr(sample, "_CHEAP_WORK", 0)
    monkeypatch.setattr(sample, "_CHEAP_LAYER", 0)


def test_a_decoder_that_halves_every_weight(cli, monkeypatch, sampled):
    values = codec._values
    monkeypatch.setattr(codec, "_values", lambda *arguments: values(*arguments) / 2)
    for model in "smoke", MAMBA:
        rows = sweep("all,extended", model=model, seq_len=4, backend="cpu").results
        assert {row.status for row in rows} == {"fail"}
    ops = "decode,embed,linear"
    place = "--backend", "cpu", "--kernels", "portable", "--iterations", 1
    rows = cli("check", *place, "--dtype", "i4,fp4", "--op", ops, "--format", "json")
    assert {row["status"] for row in rows.json["results"]} == {"fail"}


@pytest.mark.parametrize("name", ["mamba", "mamba2", "falcon-mamba"])
def test_b_and_c_swapped_in_the_layer(monkeypatch, sampled, name):
    def swapped(*arguments, **keywords):
        scan = Scan(*arguments, **keywords)
        return replace(scan, b=scan.c, c=scan.b)

    for block in mamba, mamba2:
        monkeypatch.setattr(block, "Scan", swapped)
    (row,) = sweep("int8", model=CHECKPOINTS[name], seq_len=16, backend="cpu").results
    assert (row.status, "whole layer" in row.message) == ("fail", True)


@pytest.fixture
def negated_int4(monkeypatch, sampled):
    monkeypatch.setitem(PRESETS, "six", preset(32, 6, 64))
    pack = CpuBackend.pack

    def negated(self, source, storage):
        wrong = storage.dtype.name == "int4"
        return pack(self, ArraySource(-source.read(slice(None))) if wrong else source, storage)

    monkeypatch.setattr(CpuBackend, "pack", negated)


@pytest.mark.parametrize("pattern", ["layers.1", "layers.4.*.dt_proj"])
def test_a_storage_that_only_one_layer_uses(negated_int4, pattern):
    (row,) = sweep("int8", model="six", overrides={pattern: "int4"}, backend="cpu").results
    assert (row.status, pattern[:8] in row.message) == ("fail", True)


def test_every_layer_that_sensitivity_rounds(cli, negated_int4):
    run = cli("sensitivity", "--model", "six", "--by", "layer", "--backend", "cpu")
    layers = [line for line in run.out.splitlines() if line.startswith("layers.")]
    assert (run.code, [" FAIL " in line for line in layers]) == (1, [True] * 6)


@pytest.mark.parametrize(("factor", "status"), [(1, "pass"), (1.01, "fail")])
def test_a_long_scan_that_hardly_decays(backend, monkeypatch, tmp_path, factor, status):
    """Δ = 1e-3 and A = −1e-3, where float32's rounding of the decay compounds."""
    folder = copy_checkpoint("mamba", tmp_path / "m")

    def one_slow_layer(tensors):
        for name in [name for name in tensors if "layers.1" in name or "layers.2" in name]:
            del tensors[name]
        mixer = "backbone.layers.0.mixer."
        tensors[mixer + "A_log"][:] = np.log(1e-3)
        tensors[mixer + "dt_proj.weight"][:] = 0
        tensors[mixer + "dt_proj.bias"][:] = np.log(np.expm1(1e-3))

    edit_tensors(folder, one_slow_layer)
    (folder / "config.json").write_text('{"model_type": "mamba"}')
    if factor != 1:
        if backend != "cpu":
            pytest.skip("the fault is planted in the CPU's scan")
        scan = CompiledBackend.scan
        monkeypatch.setattr(
            CompiledBackend, "scan", lambda s, x, out: scan(s, replace(x, c=x.c * factor), out)
        )
    length = 32768 if status == "pass" else 4096
    (row,) = sweep("float32", model=folder, seq_len=length, backend=backend).results
    assert row.status == status, row.message
