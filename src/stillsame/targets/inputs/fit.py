"""Fits inputs that were read or made to a model's argument names, dtype and device."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from stillsame.backends.registry import Opened
from stillsame.errors import UsageError
from stillsame.targets.libraries.diffusion import is_diffusers_model
from stillsame.targets.pretrained import is_transformers_model, under_adapter
from stillsame.targets.target import Target
from stillsame.wording import suggestion

# transformers 5 reads these from **kwargs, so no signature shows them.
_OUTPUT_SWITCHES = ("output_attentions", "output_hidden_states", "return_dict", "use_cache")
SIGNALS = ("pixel_values", "input_features", "input_values")
_NARROW_INTEGERS = (torch.int16, torch.int32, torch.uint16, torch.uint32, torch.uint64)


def argument_names(model: Any) -> list[str]:
    return [p.name for p in _parameters(model) if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]


def check_names(inputs: Mapping[str, Any], target: Target, file: Path) -> None:
    model = target.model
    known = argument_names(model)
    parameters = _parameters(model)
    if is_transformers_model(model):
        known += _OUTPUT_SWITCHES  # whatever else goes into its **kwargs is silently dropped
    elif not parameters or any(p.kind is p.VAR_KEYWORD for p in parameters):
        return
    for name in inputs:
        if name not in known:
            advice = suggestion(name, [other for other in known if other not in inputs] or known)
            raise UsageError(f"{file} holds {name!r}, which {target.spec.label} does not take. {advice}")
    if not is_transformers_model(model):
        return
    if inputs.keys().isdisjoint({model.main_input_name, "inputs_embeds", "encoder_outputs"}):
        raise UsageError(f"{file} lacks {model.main_input_name}, which {target.spec.label} needs. Add it.")
    for name, value in inputs.items():
        if name.endswith(("_ids", "_mask", *SIGNALS)) and not isinstance(value, torch.Tensor | None):
            raise UsageError(f"{name!r} in {file} is not an array. Give one, with the batch axis first.")
        if name.endswith("_mask") and value is not None and (value.isnan() | (value == torch.inf)).any():
            raise UsageError(f"{name!r} in {file} holds NaN or infinity. Give 1 to attend and 0 to ignore.")
    ids, mask = inputs.get("input_ids"), inputs.get("attention_mask")
    # Some transformers models run with a mask of another length, and say nothing.
    if ids is not None and mask is not None and ids.ndim == mask.ndim == 2 and ids.shape != mask.shape:
        raise UsageError(
            f"In {file}, input_ids is {list(ids.shape)} but attention_mask is {list(mask.shape)}. "
            "Give both one shape."
        )


def fitted(inputs: tuple[Any, ...] | dict[str, Any], target: Target, file: Path | None = None) -> Any:
    """Files keep whatever dtype NumPy or JSON gave them, which says nothing about the model."""
    untyped = file is not None and file.suffix.lower() == ".json"  # where 1 may well be a float
    model = target.model.module if isinstance(target.model, Opened) else target.model
    if model is None:  # an ONNX graph declares its dtypes, and converts for itself
        return inputs
    named = inputs if isinstance(inputs, dict) else _by_name(inputs, model)
    examples = _by_name(target.inputs, model)
    state = list(itertools.chain(model.parameters(), model.buffers())) if _is_module(model) else []
    floating = next((t.dtype for t in state if t.is_floating_point()), torch.get_default_dtype())
    tensors = [value for value in named.values() if isinstance(value, torch.Tensor)]
    all_are_floats = untyped and _is_module(model) and not _looks_up_indices(model) and len(tensors) == 1

    def fit(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: fit(key, item) for key, item in value.items()}
        if not isinstance(value, torch.Tensor):
            return value
        example = examples.get(name)
        if isinstance(example, torch.Tensor):
            dtype = example.dtype
        elif name.endswith("_ids") and not is_diffusers_model(model):  # there they are coordinates
            dtype = torch.int64
        elif value.is_floating_point() or name in SIGNALS or all_are_floats:
            dtype = floating
        elif value.is_complex():
            dtype = torch.complex128 if floating == torch.float64 else torch.complex64
        else:
            dtype = torch.int64 if value.dtype in _NARROW_INTEGERS else value.dtype
        what = f"The input {name} in {file}" if file else f"The input {name}"
        if value.is_complex() and not dtype.is_complex:
            raise UsageError(f"{what} is complex, but the model takes {dtype}. Give real numbers.")
        cast = value.to(dtype)
        if not (dtype.is_floating_point or dtype.is_complex) and not torch.equal(cast.to(value.dtype), value):
            raise UsageError(f"{what} has values that do not fit {dtype}. Give whole numbers.")
        return cast.to(state[0].device) if state else cast

    result = {name: fit(name, value) for name, value in named.items()}
    return result if isinstance(inputs, dict) else tuple(result.values())


def _by_name(inputs: Any, model: Any) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    names = itertools.chain(argument_names(model), (f"number {n}" for n in itertools.count(1)))
    return dict(zip(names, inputs if type(inputs) is tuple else (inputs,), strict=False))


def _parameters(model: Any) -> list[inspect.Parameter]:
    model = under_adapter(model)
    try:
        return list(inspect.signature(model.forward if _is_module(model) else model).parameters.values())
    except (TypeError, ValueError):  # compiled code may have no signature; the call then decides
        return []


def _is_module(model: Any) -> bool:
    return isinstance(model, torch.nn.Module)


def _looks_up_indices(model: torch.nn.Module) -> bool:
    if graph := getattr(model, "inlined_graph", None) or getattr(model, "graph", None):  # exported
        return "embedding" in str(graph)
    return any(isinstance(layer, torch.nn.Embedding | torch.nn.EmbeddingBag) for layer in model.modules())
