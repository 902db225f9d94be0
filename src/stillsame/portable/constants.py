"""The constants of a float64 run: which ones it used, and what rounding them would do."""

from __future__ import annotations

from typing import Any

import numpy as np

_FLOAT32_UNIT = 2.0**-24
_UNITS = {"float16": 2.0**-11, "bfloat16": 2.0**-8}


def rounded(values: Any, dtype: str | None) -> Any:
    """The same dtype, with only the digits that the named one holds."""
    if dtype is None or values.dtype.kind != "f":
        return values
    if dtype == "bfloat16":
        bits = np.array(values, dtype=np.float32, ndmin=1).view(np.uint32)
        nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) & np.uint32(0xFFFF0000)
        return nearest_even.view(np.float32).astype(values.dtype).reshape(values.shape)
    with np.errstate(over="ignore"):
        return values.astype(dtype).astype(values.dtype)


class WideConstants:
    def __init__(self, own: str, round_to: str | None, perturbation: dict[str, Any] | None) -> None:
        self.own = own
        self.used: set[tuple[int, int]] = set()
        """Each as its size and the sum of its bits, which is blind to how the values are laid out."""
        self.narrow_casts: set[str] = set()
        self.partly_native = False
        self.perturbs_results = bool(perturbation and perturbation["results"])
        self._round_to, self._perturbation = round_to, perturbation
        self._spare = {tuple(pair) for pair in perturbation["spare"]} if perturbation else set()
        self._results = 0

    def wide(self, values: Any) -> Any:
        """A weight, table or input as this run uses it."""
        wide = np.asarray(rounded(values.astype(np.float64), self._round_to))
        with np.errstate(over="ignore"):
            fingerprint = (wide.size, int(wide.reshape(-1).view(np.int64).sum()))
        self.used.add(fingerprint)
        if self._perturbation is None or fingerprint in self._spare:
            return wide
        return self._perturbed(wide, _UNITS.get(self._round_to or "", _FLOAT32_UNIT), fingerprint[1])

    def result(self, values: Any) -> Any:
        """What a layer returned, moved as float32 would have moved it."""
        self._results += 1
        return self._perturbed(values, _FLOAT32_UNIT, self._results)

    def note_cast(self, dtype: str) -> None:
        if _UNITS.get(dtype, 0) > _UNITS.get(self.own, 0):
            self.narrow_casts.add(dtype)

    def _perturbed(self, wide: Any, unit: float, seed: int) -> Any:
        assert self._perturbation is not None
        signs = (
            np.random.RandomState([seed % 2**32, self._perturbation["trial"]]).randint(2, size=wide.shape) * 2
            - 1
        )
        with np.errstate(all="ignore"):
            # Whole numbers are masks, counts and fills, which rounding leaves alone.
            return np.where(wide == np.round(wide), wide, wide * (1 + signs * unit))
