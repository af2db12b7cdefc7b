"""Reading master weights a block at a time."""

import numpy as np

from dtypesweep.spec.master import MasterTensor


def test_a_stream_reads_every_row_once_in_order_and_only_so_far_ahead(monkeypatch):
    monkeypatch.setattr("dtypesweep.spec.master.LARGE_BLOCK_ELEMENTS", 1)
    weights, starts = np.random.default_rng(0).standard_normal((803, 3), np.float32), []
    tensor = MasterTensor("w", weights.shape, lambda k: starts.append(k.start) or weights[k])
    blocks = []
    for rows, values in tensor.stream():
        assert max(starts) <= rows.start + 32 * 8
        blocks.append(values)
    np.testing.assert_array_equal(np.vstack(blocks), weights)
    assert tensor.extremes == (weights.min(), weights.max())
    assert sorted(starts) == [*range(0, 803, 8)]
