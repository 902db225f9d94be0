"""Which tensors' quantisation costs most? The largest error in the weights is often not the one that matters.

The KL divergence between two near models is, to second order, the change in the probabilities times the
change in the logits. The latter is a sum over the tensors, and one backward pass gives each term.
"""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import torch

from stillsame.backends.gguf.contents import Contents
from stillsame.backends.gguf.twin import Rows, Twin, failing_as_a_step, forward
from stillsame.core.tensors import Values

# The backward pass keeps every layer's activations for these.
_ROWS, _TOKENS = 4, 96
_AT_ONCE = 2**17


def shares_of_kl(
    twin: Twin, ours: Contents, theirs: Contents, names: Collection[str], rows: Rows
) -> dict[str, float]:
    """They add up to one, and may be negative. Empty if the logits do not differ or are not finite."""
    rows = [row[: _TOKENS // len(rows[:_ROWS])] for row in rows[:_ROWS]]
    terms = dict.fromkeys(names, 0.0)

    def add(name: str, gradient: Values) -> None:
        flat = gradient.reshape(-1)
        for start in range(0, flat.size if name in terms else 0, _AT_ONCE):
            x, y = (
                side.tensors[name].read(start, min(start + _AT_ONCE, flat.size)) for side in (ours, theirs)
            )
            terms[name] += float(flat[start : start + _AT_ONCE].dot(y - x))

    with failing_as_a_step(), torch.inference_mode(False), torch.enable_grad():
        change = torch.from_numpy(twin.logits(theirs, rows)).softmax(-1)
        logits = forward(twin.model(ours, add), rows)
        change -= logits.detach().softmax(-1)
        loss = (logits * change).sum()
        del logits, change
        loss.backward()
    total = sum(terms.values())
    return {name: term / total for name, term in terms.items()} if np.isfinite(total) and total > 0 else {}
