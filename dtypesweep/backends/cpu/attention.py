"""Causal attention on the CPU, a block of queries at a time, so that memory is linear."""

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.backends.operators import Attend
from dtypesweep.parallel import spans

_SCORES_AT_ONCE = 1 << 21


def attention(attend: Attend[Array], out: Array) -> None:
    """Axes are [sequence, KV head, token, head of the group, channel]."""
    sequences, length, window = attend.sequences, attend.length, attend.window
    past, group = min(int(attend.past[0, 0]), window - length), attend.group
    places = (np.arange(sequences)[:, None] * window + past + np.arange(length)).ravel()
    attend.keys[places], attend.values[places], attend.past[:] = attend.k, attend.v, past + length

    def by_head(rows: Array, *last: int) -> Array:
        return rows.reshape(sequences, -1, attend.kv_heads, *last, attend.head_width).swapaxes(1, 2)

    q, keys, values = by_head(attend.q, group), by_head(attend.keys), by_head(attend.values)
    y, scores_per_token = np.empty_like(q), attend.kv_heads * group * (past + length)
    tokens_at_once = max(1, _SCORES_AT_ONCE // scores_per_token)
    for some in spans(sequences, max(1, tokens_at_once // length)):
        for tokens in spans(length, tokens_at_once):
            queries, seen = q[some, :, tokens], slice(0, past + tokens.stop)
            flat = queries.reshape(*queries.shape[:2], -1, attend.head_width)
            weights = flat @ keys[some, :, seen].swapaxes(2, 3)
            times = np.arange(tokens.stop - tokens.start)
            is_future = times.repeat(group)[:, None] < times
            np.copyto(weights[..., past + tokens.start :], -np.inf, where=is_future)
            weights -= weights.max(3, keepdims=True)
            weights *= np.float32(attend.scale)
            mass = np.exp(weights, out=weights).sum(3, keepdims=True)
            y[some, :, tokens] = (weights @ values[some, :, seen] / mass).reshape(queries.shape)
    out[:] = y.swapaxes(1, 2).reshape(out.shape)
