"""A new dtype is one row, as docs/architecture.md says."""

import re

import pytest

from tests.helpers import MAMBA, ROOT, command, copy_product
from tests.hipsim.launcher import environment


@pytest.fixture
def product(tmp_path):
    manual = (ROOT / "docs" / "architecture.md").read_text()
    rows = re.search(r'^    DType\("int12".*$', manual, re.M)[0] + 'DType("uint9", Unsigned(9)),'
    registry = copy_product(tmp_path) / "dtypesweep" / "formats" / "registry.py"
    table = "BY_NAME_ONLY: tuple[DType, ...] = ("
    registry.write_text(registry.read_text().replace(table, table + rows))
    return tmp_path


def test_on_the_cpu(product):
    options = "--backend", "cpu", "--format", "json", "--dtype"
    run = command("--model", MAMBA, "--seq-len", 8, *options, "int8,int12,int16", cwd=product)
    narrow, row, wide = run.json["results"]
    assert (row["status"], row["bits"]) == ("pass", 12)
    assert 2 * row["weight_bytes"] == narrow["weight_bytes"] + wide["weight_bytes"]
    assert 8 < narrow["format_error"] / row["format_error"] < 32
    ops = "--op", "decode,encode,embed,linear,block"
    assert command("check", *options, "int12,uint9", "--iterations", 1, *ops, cwd=product).code == 0
    assert "int12        bits=12 set=none" in command("list", cwd=product).out


@pytest.mark.toolchain
def test_on_the_simulator(product):
    options = "--op", "decode,encode,linear", "--dtype", "int12,uint9", "--iterations", 1
    run = command("check", "--require-gpu", *options, base=environment("gfx942"), cwd=product)
    assert (run.code, " 0 failed, 0 skipped" in run.out) == (0, True), run.out + run.err
