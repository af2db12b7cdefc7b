import hashlib
from dataclasses import replace

import numpy as np
import pytest

from dtypesweep.arrays import uniform_numbers
from dtypesweep.backends.cpu.backend import CpuBackend
from dtypesweep.backends.cpu.host import HostBackend
from dtypesweep.formats.registry import find_dtype
from dtypesweep.formats.state import round_state
from dtypesweep.verify import sample
from tests.helpers import CHECKPOINTS, MAMBA, TEXT
from tests.hybrids import save_hybrid

BRIEFLY = "--text", TEXT, "--seq-len", 24, "--max-tokens", 72


@pytest.fixture
def state(cli, monkeypatch):
    monkeypatch.setattr(sample, "_CHEAP_WORK", 0)

    def rows(*options, model=CHECKPOINTS["mamba2"], backend="cpu"):
        run = cli(
            "state", "--model", model, *BRIEFLY, "--backend", backend, "--format", "json", *options
        )
        return run.json["results"]

    return rows


@pytest.mark.parametrize("name", ["mamba", "mamba2"])
def test_the_default_rows(state, backend, name):
    rows = state(model=CHECKPOINTS[name], backend=backend)
    dtypes = "float16", "bfloat16", "fp8e4m3", "fp8e5m2", "int16", "int8", "int4"
    assert [(row["dtype"], row["rounding"], row["status"]) for row in rows] == [
        (dtype, rounding, "pass") for dtype in dtypes for rounding in ("nearest", "stochastic")
    ]
    kl = {row["dtype"]: row["kl"] for row in rows}
    assert 0 < kl["float16"] < kl["bfloat16"] < kl["fp8e4m3"] < kl["int4"]
    assert [(each["first"], each["last"]) for each in rows[0]["by_position"]] == [
        (0, 3),
        (4, 7),
        (8, 15),
        (16, 22),
    ]


def test_a_float32_state_loses_nothing_even_on_rounded_weights(state):
    exact, rounded = (state("--dtype", "float32", *more)[0] for more in ((), ("--weights", "int3")))
    assert max(exact["kl"], rounded["kl"]) < 1e-10
    assert rounded["perplexity"] > 1.02 * exact["perplexity"]


def test_the_size_is_one_sequences(cli):
    options = "--dtype", "f16,uint4", "--rounding", "nearest", "--seq-len", 3, "--format", "json"
    report = cli("state", "--model", MAMBA, "--backend", "cpu", *options).json
    channels = report["master_state_bytes"] // (4 * 16)
    assert [row["state_bytes"] for row in report["results"]] == [channels * 32, channels * (8 + 8)]
    assert channels == 3 * 256


def test_random_numbers_follow_the_seed_and_not_the_batches(state, monkeypatch):
    def kl(*options):
        return state("--dtype", "int4", "--rounding", "stochastic", *options)[0]["kl"]

    usual = kl()
    assert kl("--batch", 1) == pytest.approx(usual, rel=5e-3)
    assert kl("--seed", 1) != pytest.approx(usual, rel=2e-2)
    monkeypatch.setattr(HostBackend, "chunk_tokens", 7)
    assert kl() == pytest.approx(usual, rel=5e-3)


@pytest.mark.parametrize("name", ["bfloat16", "fp8e4m3", "int4", "uint3", "nf4", "binary"])
def test_stochastic_rounding_keeps_the_mean(name):
    values, draws = np.float32([-1, -0.3337, 0.0123, 0.777, 0.9]), 1 << 16
    state = np.tile(values[:, None], draws)
    uniform = uniform_numbers(7, 3, np.arange(state.size, dtype="u4").reshape(state.shape))
    rounded = round_state(find_dtype(name).element, state, uniform).astype(np.float64)
    assert max(len(set(row)) for row in rounded) == 2
    allowed = 4 * rounded.std(1) / draws**0.5 + 2 * np.finfo(np.float32).eps
    assert (abs(rounded.mean(1) - values) <= allowed).all()


def test_a_hybrid(state, backend, tmp_path):
    rows = state("--dtype", "int8", model=save_hybrid("jamba", tmp_path), backend=backend)
    assert [(row["status"], row["state_bytes"]) for row in rows] == [("pass", 128 * (16 + 4))] * 2


def only_at_the_end(self, scan, rounding, out):
    self.scan(scan, out)
    scan.state[:] = round_state(rounding.storage.element, scan.state.T.copy(), None).T


def changed(**changes):
    right = CpuBackend.rounded_scan
    return lambda self, scan, rounding, out: right(self, scan, replace(rounding, **changes), out)


@pytest.mark.parametrize(
    ("fault", "rounding"),
    [
        (only_at_the_end, "nearest"),
        (lambda self, scan, rounding, out: self.scan(scan, out), "nearest"),
        (changed(key=1), "nearest"),
        (changed(key=None), "stochastic"),
        (changed(first_token=0), "stochastic"),
    ],
)
def test_wrong_rounding_fails(state, monkeypatch, fault, rounding):
    monkeypatch.setattr(CpuBackend, "rounded_scan", fault)
    rows = state("--dtype", "float16,int8", "--rounding", rounding)
    assert [(row["status"], "rounded scan" in row["message"]) for row in rows] == [
        ("fail", True)
    ] * 2


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (("--dtype", "q4_k"), "q4_k has blocks"),
        (("--dtype", "mxfp4"), "mxfp4 has blocks"),
        (("--rounding", "down"), "nearest or stochastic"),
        (("--scale", "channel"), "without --weights"),
        (("--seq-len", 2), "3 tokens"),
        (("--text", TEXT, "--rounding", "nearest", "--seed", 1), "nothing to draw"),
    ],
)
def test_refusals(cli, options, words):
    cli("state", "--model", MAMBA, *options).assert_refused(words)


def test_a_model_with_no_state_is_refused(cli, tmp_path):
    for model in "smoke", save_hybrid("llama", tmp_path):
        cli("state", "--model", model).assert_refused("Mamba layers")


@pytest.mark.parametrize("style", ["table", "plain", "csv", "markdown"])
def test_every_format_and_the_plot(cli, tmp_path, style):
    options = "--dtype", "int4", "--backend", "cpu", "--format", style, "--plot", tmp_path / "p.svg"
    run = cli("state", "--model", MAMBA, *BRIEFLY, *options)
    assert (run.code, "stochastic" in run.out) == (0, True)
    assert "int4 stochastic" in (tmp_path / "p.svg").read_text()


def test_each_layer_has_the_documented_key(state, monkeypatch):
    scan, keys = CpuBackend.rounded_scan, {}

    def watched(self, operands, rounding, out):
        keys[rounding.key] = None
        scan(self, operands, rounding, out)

    monkeypatch.setattr(CpuBackend, "rounded_scan", watched)
    state("--dtype", "int4", "--rounding", "stochastic", "--seed", 7)
    philox = np.random.Philox(
        key=int.from_bytes(hashlib.sha256(b"7 state").digest()[:16], "little")
    )
    assert len(keys) > 1
    assert [*keys] == philox.random_raw(len(keys)).tolist()
