import pytest

from dtypesweep import sweep
from tests.helpers import CHECKPOINTS, MAMBA, TEXT


def parts(cli, backend, model, *options):
    inputs = "--model", model, "--text", TEXT, "--max-tokens", 512
    run = cli("sensitivity", *inputs, "--backend", backend, "--format", "json", *options)
    assert run.code == 0
    return {row["part"]: row for row in run.json["results"]}


def test_kinds_are_ranked_by_damage_for_each_byte(cli, backend):
    rows = parts(cli, backend, MAMBA)
    whole = rows.pop("all matrices")
    matrices = ["embedding", "in_proj", "x_proj", "dt_proj", "out_proj"]
    assert rows.keys() == {*matrices, "A_log", "D", "conv1d"}
    assert sum(rows[name]["bytes_saved"] for name in matrices) == whole["bytes_saved"]
    rates = [row["kl"] / row["bytes_saved"] for row in rows.values()]
    assert rates == sorted(rates, reverse=True)
    assert rates[-1] > 0
    swept = sweep("int4", model=MAMBA, text=TEXT, max_tokens=512, backend=backend).results[0]
    assert whole["kl"] == pytest.approx(swept.kl)

    stretches = rows["A_log"]["by_position"]
    assert [(s["first"], s["last"]) for s in stretches][::5] == [(0, 3), (64, 126)]
    assert stretches[-1]["kl"] > 10 * stretches[0]["kl"]
    total = sum(s["kl"] * (s["last"] + 1 - s["first"]) for s in stretches)
    assert total / 127 == pytest.approx(rows["A_log"]["kl"])


def test_by_layer(cli):
    rows = parts(cli, "cpu", CHECKPOINTS["mamba2"], "--by", "layer", "--dtype", "uint3")
    assert rows.keys() == {"embedding", "layers.0", "layers.1", "lm_head", "all matrices"}
    assert all(row["kl"] > 0 for row in rows.values())
    for part in rows.keys() - {"all matrices"}:
        assert cli("--model", CHECKPOINTS["mamba2"], "--dry-run", "--set", f"{part}=int8").code == 0
