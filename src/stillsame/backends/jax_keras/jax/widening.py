"""Runs a JAX program at a wider precision, primitive by primitive.

Casting the weights would not do: Flax and Keras layers cast back to their own dtype inside.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from stillsame.backends.jax_keras.jax import private
from stillsame.backends.torch.float64.constants import Constants
from stillsame.core.run import Arithmetic
from stillsame.core.runner import Plan

MOVES = frozenset(
    {"reshape", "transpose", "squeeze", "expand_dims", "broadcast_in_dim", "slice", "split", "unstack"}
    | {"convert_element_type", "copy", "copy_p", "stop_gradient", "device_put", "stage"}
)
"""These only show their operand's values in another form."""
_CHOICES = frozenset(
    {
        "argmax",
        "argmin",
        "top_k",
        "sort",
        "gt",
        "ge",
        "lt",
        "le",
        "eq",
        "ne",
        "round",
        "floor",
        "ceil",
        "sign",
    }
)
_LOOPS = frozenset({"scan", "while", "cond", "custom_linear_solve"})


def is_float(value: Any) -> bool:
    dtype = getattr(value, "dtype", None)
    return isinstance(dtype, np.dtype) and bool(jnp.issubdtype(dtype, jnp.floating))


class WideningInterpreter:
    """Lifts every operand and dtype parameter that is narrower than the plan's precision."""

    def __init__(self, plan: Plan, own: str) -> None:
        in_float64 = plan.precision == "float64"
        self._own = jnp.dtype(own)
        self._target = jnp.dtype("float64") if in_float64 else self._own
        # torch's class, so that one weight has one fingerprint on both sides of a port.
        self._constants = Constants(plan.round_to, plan.perturbation) if in_float64 else None
        self._perturbed = plan.perturbation is not None
        self._was_32_bit = in_float64 and not jax.config.jax_enable_x64
        # For each array made in this run: whether it could have been made in advance.
        self._foldable = WeakIdKeyDictionary()
        self._narrow_casts: set[str] = set()
        self._choices: list[int] = []
        self._partly_native = self._quantised = False
        # The model sees float64 arrays, so finfo(x.dtype) gives it other numbers than in a native run.
        wide, native = np.finfo(np.float64), jnp.finfo(self._own)
        self._limits = {
            float(getattr(wide, n)): float(getattr(native, n)) for n in ("eps", "tiny", "max", "min")
        }

    def arithmetic(self) -> Arithmetic:
        used = frozenset(self._constants.used if self._constants else ())
        casts, choices = frozenset(self._narrow_casts), tuple(self._choices)
        return Arithmetic(used, casts, choices, self._partly_native, self._quantised)

    def _wide(self, dtype: Any) -> Any:
        if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < self._target.itemsize:
            return self._target
        return np.dtype("complex128") if dtype == np.complex64 and self._target == np.float64 else dtype

    def lifted(self, value: Any) -> Any:
        if not is_float(value):
            is_complex = getattr(value, "dtype", None) == np.complex64
            return jnp.asarray(value, self._wide(np.dtype("complex64"))) if is_complex else value
        wide = self._wide(value.dtype)
        if wide == value.dtype and (self._constants is None or self._was_made(value)):
            return value
        values, perturbed = np.array(value, dtype=wide), False
        if self._constants and values.ndim:
            tensor, perturbed = self._constants.tensor(torch.from_numpy(values))
            values = tensor.numpy()
        elif self._constants:
            values, perturbed = (
                np.array(self._constants.scalar(self._limits.get(float(values), float(values)))),
                True,
            )
        return self._made(jax.device_put(values), foldable=perturbed)

    def lifted_input(self, value: Any) -> Any:
        lifted = self.lifted(value)
        return self._made(lifted, foldable=False) if is_float(lifted) else lifted

    def _was_made(self, value: Any) -> bool:
        return isinstance(value, jax.Array) and value in self._foldable

    def _made(self, array: Any, *, foldable: bool) -> Any:
        self._foldable[array] = foldable
        return array

    def __call__(self, primitive: Any, operands: Sequence[Any], parameters: dict[str, Any]) -> Any:
        name = primitive.name
        self._quantised |= any(getattr(x, "dtype", None) == np.int8 and np.ndim(x) > 1 for x in operands)
        if name == "random_bits" and parameters["bit_width"] == 64 and self._was_32_bit:
            # The native run's draws as the leading bits, so that dropout drops the same values.
            bits = private.bind(primitive, operands, {**parameters, "bit_width": 32})
            return jax.device_put(np.asarray(bits).astype(np.uint64) << np.uint64(32))
        if name == "bitcast_convert_type":
            return private.bind(primitive, [self._for_its_bits(operands[0], parameters)], parameters)
        if name == "gather" and not self._was_made(operands[0]):  # spares a wide copy of a whole table
            return self.lifted(private.bind(primitive, operands, parameters))
        result = self._widened(primitive, operands, parameters)
        if name in _CHOICES and any(map(is_float, operands)):
            made = result if primitive.multiple_results else [result]
            chosen = (array for array in made if not (primitive.multiple_results and is_float(array)))
            self._choices += [hash((np.asarray(array, np.float64) + 0.0).tobytes()) for array in chosen]
        return result

    def _for_its_bits(self, operand: Any, parameters: dict[str, Any]) -> Any:
        if not is_float(operand) or operand.dtype.itemsize == np.dtype(parameters["new_dtype"]).itemsize:
            return operand
        self._partly_native = True
        return operand.astype(self._own)

    def _widened(self, primitive: Any, operands: Sequence[Any], parameters: dict[str, Any]) -> Any:
        if primitive.name in _LOOPS:  # traced beforehand, with its own dtypes inside
            self._partly_native = True
            return private.bind(primitive, operands, parameters)
        dtypes = {name: value for name, value in parameters.items() if isinstance(value, np.dtype)}
        self._narrow_casts.update(
            d.name
            for d in dtypes.values()
            if jnp.issubdtype(d, jnp.floating) and d.itemsize < self._own.itemsize
        )
        lifted = [self.lifted(operand) for operand in operands]
        result = private.bind(
            primitive, lifted, {**parameters, **{n: self._wide(d) for n, d in dtypes.items()}}
        )
        if self._constants is None:
            return result
        # What comes of perturbed constants and whole numbers alone may be a table on the other side.
        foldable = all(self._foldable.get(operand) for operand in lifted if is_float(operand))
        if primitive.multiple_results:
            return [self._made(array, foldable=foldable) if is_float(array) else array for array in result]
        if self._perturbed and is_float(result) and primitive.name not in MOVES:
            moved = self._constants.computed(torch.from_numpy(np.array(result)), foldable=foldable)
            result = jax.device_put(moved.numpy())
        return self._made(result, foldable=foldable) if is_float(result) else result
