"""Probes that share their work measure what whole runs of their own would."""

from collections import Counter

import numpy as np
import pytest

from dtypesweep.backends.select import open_named
from dtypesweep.measure import metrics
from dtypesweep.models.stored import StoredModel
from dtypesweep.rounding import probes
from dtypesweep.rounding.progress import no_progress
from dtypesweep.rounding.saved_work import NoSavedWork
from tests.helpers import MAMBA, workload_of
from tests.hybrids import save_hybrid


@pytest.mark.parametrize("name", ["mamba", "granite-experts", "jamba"])
def test_each_probe_gives_the_kl_of_its_own_model(backend, monkeypatch, tmp_path, name):
    monkeypatch.setattr(StoredModel, "nearly_unrounded", StoredModel.unrounded)
    workload = workload_of(
        MAMBA if name == "mamba" else save_hybrid(name, tmp_path), batch=3, seq_len=9
    )
    master, tokens = workload.master, workload.inputs
    groups = probes.probe_groups(master, master.matrices)
    with open_named(backend) as opened:
        opened.rounding_bytes = 5 * 4 * tokens.size * master.architecture.width
        found = probes.probe(opened, master, tokens, groups, no_progress, NoSavedWork())
        runner, unrounded = (
            workload.evaluator(opened, "off"),
            StoredModel.unrounded(master).storages,
        )
        runner.run_master()
        for names, kl in zip(groups, found, strict=True):
            model = StoredModel(master, unrounded | dict.fromkeys(names, probes.PROBE))
            expected = metrics.window_mean(runner.run(model).scores["kl"])[0]
            assert kl == pytest.approx(expected, rel=1e-9, abs=1e-14), names[0]
    assert len(groups) > 5 and max(found) > 1e-6


def test_a_layers_matrix_is_mounted_once_as_it_is_and_once_rounded(monkeypatch):
    workload, mounted = workload_of(MAMBA, batch=3, seq_len=9), Counter()
    master = workload.master
    groups = probes.probe_groups(master, master.matrices)
    with open_named("cpu") as backend:
        mount = backend.mount
        monkeypatch.setattr(backend, "mount", lambda k: mounted.update([k.master.name]) or mount(k))
        probes.probe(backend, master, workload.inputs, groups, no_progress, NoSavedWork())
    assert {count for name, count in mounted.items() if ".layers." in name} == {2}


@pytest.mark.parametrize(("groups", "windows"), [(1, 16), (16, 16), (32, 8), (57, 4), (500, 4)])
def test_many_probes_take_fewer_windows_from_all_through_the_text(groups, windows):
    picked = probes.probe_windows(np.arange(128)[:, None], groups)
    assert picked[:, 0].tolist() == [*range(0, 128, 128 // windows)]
