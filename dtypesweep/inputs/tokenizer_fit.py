"""Tells a tokenizer that is too small for a model from an embedding that is only padded."""

import numpy as np

from dtypesweep.arguments import option
from dtypesweep.arrays import Array
from dtypesweep.checkpoints.tokenizer import Tokenizer
from dtypesweep.errors import InputError

# A trained model gives its padding next to no probability. An untrained one gives every row about
# the same, and is known by an entropy within a nat of the most.
_MOST_SHARE, _MOST_SHARE_UNTRAINED = 0.05, 0.5
_UNTRAINED_ENTROPY_GAP = 1.0


def require_fitting_tokenizer(tokenizer: Tokenizer, logits: Array) -> None:
    """`logits` are the master's, [tokens, vocabulary]."""
    vocabulary, missing = logits.shape[1], tokenizer.missing_ids(logits.shape[1])
    with np.errstate(invalid="ignore"):
        logs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        entropy = -(np.exp(logs) * logs).sum(1).mean()
    share = np.exp(logs[:, missing]).sum(1).mean()
    is_untrained = entropy > np.log(vocabulary) - _UNTRAINED_ENTROPY_GAP
    if share > (_MOST_SHARE_UNTRAINED if is_untrained else _MOST_SHARE):
        raise InputError(
            f"{tokenizer.path} lacks {len(missing)} of the model's {vocabulary} token ids, and the "
            f"model gives those {share:.0%} of its probability, so it is another model's "
            f"tokenizer: name the right one with {option('tokenizer')}"
        )
