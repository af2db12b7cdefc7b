"""What has been released, as literals. Names may be added to the product, and never taken away."""

import inspect

import click
import pytest

import dtypesweep
from dtypesweep.backends.cpu.host import HostBackend
from dtypesweep.cli.main import cli as root
from tests.helpers import DATA, MAMBA, QUICK, command
from tests.hipsim.launcher import find_toolchain

NAMES = """BackendError BackendUnavailable DtypesweepError DtypesweepWarning Encoded InputError
    Model Mounted Report Row __version__ build_model decode encode mount sweep"""
SIGNATURES = {
    "sweep": """dtype='all' * model='smoke' text=None scale=None fit='absmax' overrides=() seed=None
        d_model=None seq_len=None batch=None max_tokens=None tokenizer=None revision=None
        backend='auto' device=None kernels=None require_gpu=False verify='sample' max_kl=None
        max_ppl_increase=None max_size=None on_skip=None on_row=None""",
    "build_model": """model='smoke' dtype='float32' * scale=None fit='absmax' overrides=()
        seed=None d_model=None revision=None""",
    "mount": "model backend='auto' * device=None kernels=None",
    "encode": "array dtype * scale='tensor' fit='absmax'",
    "decode": "encoded *",
}
ALL = """float64 float32 float16 bfloat16 fp8e4m3 fp8e5m2 int64 int32 int16 int8 uint64 uint32
    uint16 uint8 int4 uint4 fp4 int2 uint2 ternary binary int uint uintptr complex64 complex128 nf4
    fp6 int6 uint6 int5 uint5 int3 uint3"""
EXTENDED = "fp8e4m3fnuz fp8e5m2fnuz fp6e2m3 mxfp8 mxfp6 mxfp4"

DTYPE = " --dtype -dtype "
PLACE = " --backend --device --kernels --require-gpu "
INPUT = (
    " --model --revision --text --tokenizer --max-tokens --seq-len --batch --seed --scale --fit "
)
FLAGS = {
    "": f"""{DTYPE} {PLACE} {INPUT} --d-model --set --verify --max-kl --max-ppl-increase --max-size
        --dry-run --plot --version""",
    "list": "",
    "doctor": "",
    "check": f"{DTYPE} {PLACE} --op --iterations --dump --replay --junit",
    "compile": f"{DTYPE} --arch --scale",
    "bench": f"{DTYPE} {PLACE} {INPUT} --op --shape --tokens --repeats --set --plot",
    "sensitivity": f"{DTYPE} {PLACE} {INPUT} --by --verify --plot",
    "compare": "",
}

# Each maps the path of a JSON object to its fields. A list stands for its first item.
EVERY_REPORT = {
    "": """schema command complete backend device kernels versions source settings skipped warnings
        error results""",
    "versions": "dtypesweep python numpy",
}
STORED = "model random_weights d_model scale fit set"
SCORED = f"{STORED} seed seq_len windows text verify"
SWEEP = {
    "": "master_perplexity budget recommended",
    "budget": "max_kl",
    "device": "name target cores",
    "settings": SCORED,
    "results": """dtype status message bits extended scale shape checksum weight_bytes
        bits_per_weight model_bytes weights_digest output_norm probes format_error kernel_error
        verified perplexity perplexity_stderr kl kl_stderr top1 pareto""",
    "results.verified": "layers of_layers tokens of_tokens matrix_rows",
}
DRY_RUN = {
    "": "parameters",
    "settings": STORED,
    "sizes": "dtype bits extended scale weight_bytes bits_per_weight model_bytes",
}
DOCTOR = {
    "": "cache",
    "results": "backend status library versions device kernel_error message cure",
}
CHECK = {"settings": "iterations", "results": "name op dtype target status error message mismatch"}
BENCH = {
    "": "bandwidth_gb_per_second",
    "settings": "op shape scale fit seed",
    "results": """dtype bits extended status message phase tokens kernel_error bytes_moved seconds
        spread repeats tokens_per_second gb_per_second bandwidth_share tflops""",
}
SENSITIVITY = {
    "": "master_perplexity",
    "settings": f"{SCORED} dtype by",
    "results": """part status message tensors bytes_saved kernel_error kl kl_stderr kl_per_megabyte
        perplexity perplexity_stderr top1""",
    "results.by_position": "first last kl format_error",
}
COMPARE = {
    "settings": SCORED,
    "results": "dtype status message share_of_tolerance",
    "sides": "backend device versions",
}
COMPILE = {
    "settings": "targets",
    "results": "target kernel dtype variant status message registers spilled_bytes shared_bytes",
}
CPU = "--backend", "cpu"
SMOKE = DATA / "reports" / "schema-1-smoke.json"


def test_names():
    assert set(NAMES.split()) <= set(dtypesweep.__all__)
    assert issubclass(dtypesweep.InputError, ValueError)
    for name in "InputError", "BackendError", "BackendUnavailable":
        assert issubclass(getattr(dtypesweep, name), dtypesweep.DtypesweepError)


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    positional, keywords = [], set()
    for p in inspect.signature(getattr(dtypesweep, name)).parameters.values():
        spelt = p.name if p.default is p.empty else f"{p.name}={p.default!r}"
        (keywords.add if p.kind is p.KEYWORD_ONLY else positional.append)(spelt)
    before, after = (part.split() for part in SIGNATURES[name].split("*"))
    assert positional == before
    assert set(after) <= keywords
    assert all("=" in keyword for keyword in keywords)


def test_attributes():
    model, report = dtypesweep.build_model(), dtypesweep.sweep("int4", backend="cpu")
    with dtypesweep.mount(model, "cpu") as mounted:
        released = [
            (dtypesweep.encode([1], "int4"), "dtype scale shape nbytes packed scales offsets"),
            (model, "dtype weight_bytes model_bytes"),
            (mounted, "forward backend"),
            (report, f"ok {EVERY_REPORT[''].removeprefix('schema command')} {SWEEP['']}"),
            (report.results[0], SWEEP["results"]),
        ]
    assert [
        name for held, names in released for name in names.split() if not hasattr(held, name)
    ] == []


@pytest.mark.parametrize(("group", "members"), [("all", ALL), ("extended", EXTENDED)])
def test_sets_of_dtypes(cli, group, members):
    sizes = cli("--dry-run", "--dtype", group, "--format", "json").json["sizes"]
    assert [row["dtype"] for row in sizes] == members.split()


@pytest.mark.parametrize("name", FLAGS)
def test_flags(name):
    parameters = (root.commands[name] if name else root).params
    flags = {flag for p in parameters if isinstance(p, click.Option) for flag in p.opts}
    assert {*FLAGS[name].split(), "--format", "--output"} <= flags


@pytest.mark.parametrize(
    ("arguments", "fields"),
    [
        (("--model", MAMBA, *QUICK, "--dtype", "int4", "--max-kl", 1), SWEEP),
        (("--dry-run",), DRY_RUN),
        (("list",), {"results": "dtype bits extended code scaling aliases"}),
        (("doctor",), DOCTOR),
        (("check", *CPU, "--op", "rotary"), CHECK),
        (("bench", *CPU, "--op", "linear", "--shape", "8x8", "--dtype", "int4"), BENCH),
        (("sensitivity", "--model", MAMBA, *QUICK), SENSITIVITY),
        (("compare", SMOKE, SMOKE), COMPARE),
        pytest.param(
            ("compile", "--arch", "gfx942", "--dtype", "f32"), COMPILE, marks=pytest.mark.toolchain
        ),
    ],
)
def test_json_fields(cli, monkeypatch, arguments, fields):
    monkeypatch.setattr(HostBackend, "flush_bytes", 1 << 16)
    if fields is COMPILE:
        run = command(*arguments, "--format", "json", env={"ROCM_PATH": find_toolchain()})
    else:
        run = cli(*arguments, "--format", "json")
    for path, names in [*EVERY_REPORT.items(), *fields.items()]:
        held = run.json
        for key in filter(None, path.split(".")):
            held = held[key][0] if isinstance(held[key], list) else held[key]
        assert set(names.split()) <= held.keys(), path
