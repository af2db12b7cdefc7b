"""Hybrids compute what the reference does, and are seen to fail where they do not."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from dtypesweep import build_model, mount, sweep
from dtypesweep.backends.cpu.backend import CpuBackend
from dtypesweep.backends.cpu.compiled import CompiledBackend
from dtypesweep.backends.cpu.host import HostBackend
from dtypesweep.backends.operators import Attend, GenericOperators, Rotary
from dtypesweep.backends.select import open_named
from dtypesweep.models.blocks import attention
from dtypesweep.models.mounted import MountedWeights
from dtypesweep.reference.routing import shares
from dtypesweep.spec.blocks import Routing
from dtypesweep.verify import sample
from dtypesweep.verify.operators import VERIFIERS
from dtypesweep.verify.verifier import Verifier
from tests.helpers import edit_tensors
from tests.hybrids import HYBRIDS, save_hybrid


@pytest.fixture(params=["whole", "sampled"])
def extent(request, monkeypatch):
    if request.param == "sampled":
        monkeypatch.setattr(sample, "_CHEAP_WORK", 0)


def one_row(model, backend="cpu", **options):
    return sweep(
        "int8", model=model, backend=backend, **{"seq_len": 40, "batch": 2} | options
    ).results[0]


@pytest.mark.parametrize("name", HYBRIDS)
def test_each_passes_with_a_whole_layer_of_each_kind(backend, tmp_path, name, extent):
    row = one_row(save_hybrid(name, tmp_path), backend)
    assert (row.status, row.verified.whole_layers) == ("pass", len({*map(str, HYBRIDS[name][1])}))
    assert 0 < row.kernel_error < 1e-5


@pytest.mark.parametrize("name", ["falcon", "granite-experts"])
def test_a_window_in_chunks_is_the_same_window(backend, monkeypatch, tmp_path, name):
    model = save_hybrid(name, tmp_path)
    whole = one_row(model, backend)
    with open_named(backend) as opened:
        monkeypatch.setattr(type(opened), "chunk_tokens", 9)
    monkeypatch.setattr("dtypesweep.models.language.PASS_ELEMENTS", 64 * 20)
    cut = one_row(model, backend)
    assert cut.status == "pass"
    assert cut.probes == pytest.approx(whole.probes, abs=1e-5 * whole.output_norm)


def test_every_operator_that_computes_is_verified():
    moves_memory = {"scope", "upload", "read", "empty"}
    assert GenericOperators.__abstractmethods__ - moves_memory <= {*VERIFIERS, *vars(Verifier)}


@pytest.mark.parametrize(
    ("op", "out"),
    [
        ("attention", 1),
        ("rotary", 1),
        ("activate", 3),
        ("scale_add", 3),
        ("route", 4),
        ("take_rows", 2),
        ("add_rows", 3),
        ("linear_by_expert", 3),
        ("add_experts", 3),
    ],
)
@pytest.mark.parametrize("factor", [1.001, np.nan])
def test_each_operator_is_seen_when_wrong(monkeypatch, tmp_path, op, out, factor, extent):
    right = getattr(CpuBackend, op)

    def wrong(self, *arguments):
        right(self, *arguments)
        getattr(arguments[out], "shares", arguments[out])[:] *= factor

    monkeypatch.setattr(CpuBackend, op, wrong)
    monkeypatch.setattr(HostBackend, "expert_bytes", ("expert" in op) << 30)
    with np.errstate(all="ignore"):
        row = one_row(save_hybrid("granite-experts", tmp_path))
    assert (row.status, VERIFIERS[op][0] in row.message) == ("fail", True)


def test_a_listed_expert_that_was_not_chosen_is_seen(monkeypatch, tmp_path, extent):
    right = CpuBackend.route

    def wrong(self, *arguments):
        right(self, *arguments)
        arguments[-1].experts[-1] = arguments[-1].experts[-2]

    monkeypatch.setattr(CpuBackend, "route", wrong)
    row = one_row(save_hybrid("granite-experts", tmp_path))
    assert (row.status, "routing listed" in row.message) == ("fail", True)


@pytest.mark.parametrize("name", ["granite-experts", "nemotron-latent", "jamba"])
@pytest.mark.parametrize("activations", ["float32", "llama.cpp"])
def test_experts_give_the_same_together_as_in_turn(
    backend, monkeypatch, tmp_path, name, activations
):
    model, calls = save_hybrid(name, tmp_path), []
    with open_named(backend) as opened:
        kind, right = type(opened), type(opened).add_experts
    monkeypatch.setattr(kind, "add_experts", lambda *arguments: calls.append(right(*arguments)))
    options = {"overrides": {"experts.1": "f32"}, "activations": activations, "seq_len": 9}

    def row_with_room(size):
        monkeypatch.setattr(kind, "expert_bytes", property(lambda _: size, lambda *_: None))
        return sweep("q8_0", model=model, backend=backend, **options).results[0], len(calls)

    (in_turn, before), (together, after) = row_with_room(0), row_with_room(1 << 30)
    assert (in_turn.status, together.status, before, after > 0) == ("pass", "pass", 0, True)
    assert together.weights_digest == in_turn.weights_digest
    # A rounded input can go a whole step the other way, for the least difference before it.
    tolerance = 1e-5 if activations == "float32" else 1e-3
    assert together.probes == pytest.approx(in_turn.probes, abs=tolerance * in_turn.output_norm)


def test_experts_take_tokens_in_turns_where_their_activations_would_not_fit(monkeypatch, tmp_path):
    model, taken, right = save_hybrid("granite-experts", tmp_path), [], CpuBackend.add_experts
    whole = one_row(model)

    def add_experts(self, *arguments):
        taken.append(len(arguments[-1]))
        right(self, *arguments)

    monkeypatch.setattr(CpuBackend, "add_experts", add_experts)
    monkeypatch.setattr(HostBackend, "expert_bytes", 1 << 30)
    monkeypatch.setattr(HostBackend, "expert_activation_bytes", 50_000)
    in_turns = one_row(model)
    assert (in_turns.status, 1 < max(taken) < 40) == ("pass", True)
    assert in_turns.probes == pytest.approx(whole.probes, abs=1e-5 * whole.output_norm)


def test_wrong_wiring_is_seen(monkeypatch, tmp_path, extent):
    monkeypatch.setattr(attention, "Rotary", lambda *sizes, base, scaling: Rotary(*sizes))
    row = one_row(save_hybrid("llama", tmp_path))
    assert (row.status, "whole layer" in row.message) == ("fail", True)


def twin_experts(tensors):
    """Experts 0 and 1 differ, but their scores do by no more than float32's rounding."""
    router = tensors["model.layers.1.feed_forward.router.weight"]
    router[1] = np.nextafter(router[0], np.random.default_rng(0).standard_normal(64, np.float32))


def test_a_near_tie_is_no_failure(backend, cli, tmp_path, extent):
    edit_tensors(model := save_hybrid("jamba", tmp_path), twin_experts)
    assert one_row(model, backend).status == "pass"
    run = cli(
        "bench",
        "--model",
        model,
        "--dtype",
        "int8",
        "--seq-len",
        6,
        "--batch",
        16,
        "--repeats",
        1,
        "--backend",
        backend,
    )
    assert run.code == 0


def test_only_a_near_tie_is_settled_by_the_backend():
    logits = np.array([[0, 1, 1 + 1e-6, -1], [0, 1, 1.01, -1]])
    favoured = np.array([[False, True, False, False]] * 2)
    assert shares(logits, None, Routing(chosen=1), favoured).argmax(1).tolist() == [1, 2]
    # Two groups tie for the place that one of them is given.
    grouped, routing = (
        np.array([[3, 3, 0, 2, 1, 1 + 1e-7]]),
        Routing(scoring="sigmoid", normalised=True, chosen=3, groups=3, kept_groups=2),
    )
    bias = np.array([[0, 0, 0, 0.5 - 1 / (1 + np.exp(-2)) + 2 / (1 + np.exp(-1)) - 1, 0, 0]])
    for third in 3, 5:
        favoured = np.isin(np.arange(6), [0, 1, third])[None]
        assert ((shares(grouped, bias, routing, favoured) != 0) == favoured).all()


def test_a_token_mounts_only_its_experts_and_one_at_a_time(monkeypatch, tmp_path):
    model, present, right = save_hybrid("nemotron-experts", tmp_path), [], MountedWeights._mount

    def mounting(self, name):
        right(self, name)
        present.append({key.split(".")[5] for key in self.matrices if ".experts." in key})

    monkeypatch.setattr(MountedWeights, "_mount", mounting)
    row = one_row(model, seq_len=1, batch=1)
    assert (max(map(len, present)), len(set.union(*present)) <= 4) == (1, True)
    assert row.weights_digest == one_row(model).weights_digest


def test_attentions_memory_is_linear_in_the_window():
    def peak(length):
        q, k, v, keys, values, out = np.ones((6, length, 8), np.float32)
        tracemalloc.start()
        CpuBackend().attention(Attend(q, k, v, keys, values, np.zeros((1, 1), "f4"), 1, 8, 1), out)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(8192) < 2 * peak(2048)


@pytest.mark.parametrize(
    ("pattern", "count"),
    [
        ("q_proj", 1),
        ("self_attn", 4),
        ("experts.input_linear", 10),
        ("block_sparse_moe.output_linear", 10),
        ("experts.3", 4),
        ("embed_tokens", 1),
        ("embedding", 1),
    ],
)
def test_set_takes_the_checkpoints_names(cli, tmp_path, pattern, count):
    options = "--dry-run", "--format", "json", "--set", f"{pattern}=f16"
    report = cli("--model", save_hybrid("granite-experts", tmp_path), *options).json
    assert len(report["settings"]["set"]) == count


def test_sensitivity_rounds_experts_together_and_never_routers(cli, tmp_path):
    model = save_hybrid("nemotron-latent", tmp_path)
    run = cli(
        "sensitivity", "--model", model, "--seq-len", 8, "--backend", "cpu", "--format", "json"
    )
    tensors = {row["part"]: row["tensors"] for row in run.json["results"]}
    assert (run.code, tensors["experts.up_proj"], tensors["shared_experts.up_proj"]) == (0, 8, 1)
    assert "gate" not in tensors


@pytest.mark.parametrize("name", ["falcon", "granite-experts"])
def test_bench_decodes_from_the_cache_in_a_graph(backend, cli, tmp_path, name):
    options = "--seq-len", 70, "--batch", 2, "--dtype", "int4", "--repeats", 3, "--format", "json"
    run = cli("bench", "--model", save_hybrid(name, tmp_path), "--backend", backend, *options)
    assert [(row["status"], row["in_graph"]) for row in run.json["results"]] == [("pass", True)] * 2


def test_bench_sees_a_cache_that_is_not_kept(cli, monkeypatch, tmp_path):
    right = CompiledBackend.attention

    def forgetful(self, attend, out):
        right(self, replace(attend, past=attend.past * 0) if attend.length == 1 else attend, out)

    monkeypatch.setattr(CompiledBackend, "attention", forgetful)
    run = cli(
        "bench",
        "--model",
        save_hybrid("jamba", tmp_path),
        "--dtype",
        "f32",
        "--seq-len",
        8,
        "--repeats",
        1,
        "--backend",
        "cpu",
    )
    assert (run.code, "decode differs from prefill" in run.out) == (1, True)


def test_a_mounted_hybrid_is_causal(tmp_path):
    tokens = np.arange(12).reshape(1, -1)
    with mount(build_model(save_hybrid("granite-experts", tmp_path)), "cpu") as mounted:
        np.testing.assert_allclose(
            mounted.forward(tokens[:, :5]), mounted.forward(tokens)[:, :5], atol=1e-5
        )
