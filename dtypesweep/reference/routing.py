"""The choice of experts in float64. Rows are tokens, and columns are experts."""

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.reference.operators import softmax, softplus
from dtypesweep.spec.blocks import Routing

# Merits this close, as a share of the largest logit, may fall either way in float32.
NEAR_TIE = 1e-4


def _best(merits: Array, count: int) -> Array:
    marks = np.zeros(merits.shape, bool)
    np.put_along_axis(marks, np.argsort(-merits, axis=1, kind="stable")[:, :count], True, 1)
    return marks


def shares(
    logits: Array, correction: Array | None, routing: Routing, favoured: Array | None
) -> Array:
    """Settles near-ties for the `favoured` experts, which are those that a backend chose."""
    is_sigmoid = routing.scoring == "sigmoid"
    scores = np.exp(-softplus(-logits)) if is_sigmoid else softmax(logits)
    merits = (scores if is_sigmoid else logits) + (0 if correction is None else correction)
    favoured = np.zeros(logits.shape, bool) if favoured is None else favoured
    nudge = NEAR_TIE * np.maximum(1, np.abs(logits).max(1, keepdims=True))
    if routing.kept_groups < routing.groups:
        by_group = len(logits), routing.groups, -1
        group_merits = np.sort(merits.reshape(by_group), axis=2)[..., -2:].sum(2)
        # A group was kept if an expert of it was chosen, and dropped if a better one was not.
        least = np.where(favoured, merits, np.inf).min(1, keepdims=True)
        was_kept = favoured.reshape(by_group).any(2)
        was_dropped = (merits > least + nudge).reshape(by_group).any(2) & ~was_kept
        kept = _best(group_merits + nudge * was_kept - nudge * was_dropped, routing.kept_groups)
        merits = np.where(kept.repeat(logits.shape[1] // routing.groups, 1), merits, -np.inf)
    chosen = np.where(_best(merits + nudge * favoured, routing.chosen), scores, 0)
    total = chosen.sum(1, keepdims=True) + 1e-20 if routing.normalised else 1
    return routing.factor * chosen / total
