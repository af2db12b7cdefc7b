"""The CPU's kernels on other processors, and with planted bugs that `check` must notice."""

import platform

import pytest

from dtypesweep.backends.cpu import compiler, variants
from dtypesweep.backends.cpu.launches import LAUNCHER
from dtypesweep.formats.storage import Storage
from tests.helpers import command, copy_product

pytestmark = pytest.mark.rebuilds
# Between them, these take every branch that depends on the processor.
DTYPES = "q4_k,float16,iq4_nl,mxfp4,iq3_xxs"


@pytest.mark.parametrize("dtypes", ["all", "extended,gguf,iq,nvfp4"])
def test_this_processor_passes_all_of_check(cli, dtypes):
    run = cli("check", "--kernels", "compiled", "--iterations", 1, "--dtype", dtypes)
    assert (run.code, " 0 failed, 0 skipped" in run.out) == (0, True), run.out


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these run on x86-64")
@pytest.mark.parametrize("processor", ["x86_64", "x86_64_v3"])
def test_narrower_vectors_pass_check(cli, monkeypatch, processor):
    monkeypatch.setattr(compiler, "MACHINE", (f"-mcpu={processor}",))
    run = cli("check", "--kernels", "compiled", "--iterations", 1, "--dtype", DTYPES)
    assert (run.code, " 0 failed, 0 skipped" in run.out) == (0, True), run.out


@pytest.mark.parametrize(
    ("target", "magic"), [("aarch64-linux-gnu", b"\x7fELF"), ("aarch64-macos", b"\xcf\xfa\xed\xfe")]
)
def test_they_link_for_arm(target, magic):
    storage = Storage.of("iq4_xs")
    fixed = [value for value in vars(variants).values() if isinstance(value, compiler.Variant)]
    for variant in (
        LAUNCHER,
        *fixed,
        variants.decoder(storage),
        variants.encoder(storage),
        variants.round_columns(storage.element),
    ):
        assert compiler.build(variant, ("-target", target)).startswith(magic)


@pytest.mark.parametrize(
    ("file", "right", "wrong", "dtype", "op"),
    [
        ("decode.cpp", "column + first);", "column);", "int4", "linear"),
        ("linear.cpp", "sums, column > 0", "sums, column > DEPTH", "int4", "linear"),
        (
            "tiles.h",
            "store(&out(token, row), sums, rows_left)",
            "store(&out(token, row), sums)",
            "int4",
            "linear",
        ),
        ("scan.cpp", "head_channels == 1 && stride == 1", "stride == 1", None, "scan"),
        ("attention.cpp", "*= kept", "*= 1", None, "attention"),
        ("digest.cpp", "row < rows ? sum : 0", "sum", "int4", "encode"),
        ("by_range.h", "importance[first + i]", "importance[i]", "int4", "encode"),
        ("search.h", "its_error < error", "its_error <= error", "q4_k", "encode"),
        ("calibration.cpp", "larger(first, column + PANEL_LANES)", "first", None, "gram"),
        ("round_columns.cpp", "coupling(i, column)", "coupling(column, i)", "int4", "gptq"),
        ("round_vector.h", "loss(moved) < loss(errors)", "-1", "iq2_xs", "gptq"),
        ("entries.h", "pulls[i] < least", "sizes[i] < least", "iq3_xxs", "gptq"),
    ],
)
def test_check_notices_a_planted_bug(tmp_path, file, right, wrong, dtype, op):
    (source,) = (copy_product(tmp_path) / "kernels").rglob(file)
    assert source.read_text().count(right) == 1
    source.write_text(source.read_text().replace(right, wrong))
    options = "--op", op, "--iterations", 1, *["--dtype", dtype] * bool(dtype)
    run = command("check", "--kernels", "compiled", *options, cwd=tmp_path)
    assert (run.code, "FAIL " in run.out) == (1, True), run.out + run.err
