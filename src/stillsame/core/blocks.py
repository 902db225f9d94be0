"""Goes through large arrays a block at a time, so that nothing of their size is made on the way."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from stillsame.core import spill

# It fits the cache, and BLAS starts no threads for it, which would fight the model's.
BLOCK = 2**13


def blocks(
    *arrays: NDArray[Any],
    dtype: DTypeLike | None = None,
    keep: NDArray[np.bool_] | None = None,
    size: int = BLOCK,
) -> Iterator[tuple[NDArray[Any], ...]]:
    """Flat pieces of arrays of one shape, each good until the next. `keep` is broadcast, and selects."""
    if arrays[0].size <= size:
        chosen = arrays if keep is None else (x[np.broadcast_to(keep, x.shape)] for x in arrays)
        yield tuple(np.asarray(x, dtype=dtype).ravel() for x in chosen)
        return
    operands = [*arrays] if keep is None else [*arrays, keep]
    dtypes: Any = [dtype] * len(arrays) + [None] * (keep is not None)
    contiguous: Any = [["readonly", "contig"]] * len(operands)
    read = size * sum(x.itemsize for x in arrays)
    for found in np.nditer(
        operands, ["external_loop", "buffered"], contiguous, dtypes, casting="unsafe", buffersize=size
    ):
        parts: Any = found if len(operands) > 1 else (found,)
        yield parts if keep is None else tuple(part[parts[-1]] for part in parts[:-1])
        spill.note_read(read)
