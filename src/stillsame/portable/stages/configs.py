"""A transformers model's config and generation config, and the same weights under other settings."""

from __future__ import annotations

import copy
import inspect
import re
import sys
import tempfile
from collections.abc import Callable
from typing import Any

from ..pretrained import effective_settings
from .stage import Stage, plain, shallow_copy

# They say who saved the model, or another stage judges them.
_NOT_SETTINGS = (
    "transformers_version",
    "name_or_path",
    "architectures",
    "auto_map",
    "dtype",
    "torch_dtype",
    "id2label",
    "label2id",
    "problem_type",
)
_NEW_TOKENS = 12


def _flat(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in settings.items():
        if not name.startswith("_") and name not in _NOT_SETTINGS:
            nested = isinstance(value, dict) and value
            found.update(_flat(value, f"{prefix}{name}.") if nested else {prefix + name: value})
    return found


class Config(Stage):
    """`saved_dtype` gives the checkpoint's dtype, or None if it is unknown or the user chose one."""

    def __init__(
        self, model: Any, network: Any, saved_dtype: Callable[[], str | None], by_user: bool
    ) -> None:
        self.model, self._network, self._saved_dtype = model, network, saved_dtype
        self._by_user = by_user

    def settings(self) -> dict[str, Any]:
        return _flat(plain(self._network.config.to_dict()))

    def changed(self, settings: dict[str, Any]) -> Config:
        """Built anew around the same tensors, as layers read most settings only when they are built."""
        torch, network, settings = sys.modules["torch"], self._network, dict(settings)
        weight, config = next(network.parameters()), copy.deepcopy(network.config)
        dtype = getattr(torch, settings.pop("dtype")) if "dtype" in settings else weight.dtype
        for path, value in settings.items():
            _set(config, path, value)
        options = {"torch_dtype": dtype}
        if hasattr(config, "_attn_implementation"):
            options["attn_implementation"] = network.config._attn_implementation
        built, loading = type(network).from_pretrained(
            None, config=config, state_dict=network.state_dict(), output_loading_info=True, **options
        )
        if loading["missing_keys"]:
            raise ValueError("its weights do not fit these settings")
        built.to(weight.device).train(network.training)
        return Config(_replacing(self.model, network, built), built, self._saved_dtype, self._by_user)

    def ask_read_at(self, place: str) -> dict[str, Any]:
        """The settings that the class of the innermost layer on this dotted path mentions."""
        layer = self.model
        for name in place.split("."):
            if name not in layer._modules:
                break
            layer = layer._modules[name]
        words = set(re.findall(r"\w+", inspect.getsource(type(layer))))
        return {"settings": [path for path in self.settings() if path.rpartition(".")[2] in words]}

    def ask_dtype(self) -> dict[str, Any]:
        """What `from_pretrained` gives in this environment when it is not told a dtype."""
        saved = self._saved_dtype()
        if saved in (None, "float32"):
            return {"saved": saved, "loaded": saved}
        # A tiny model in that dtype, as the real one may not fit in memory twice.
        torch, transformers = sys.modules["torch"], sys.modules["transformers"]
        config = transformers.BertConfig(
            vocab_size=4, hidden_size=4, intermediate_size=4, num_hidden_layers=1, num_attention_heads=1
        )
        with tempfile.TemporaryDirectory() as folder:
            transformers.BertModel(config).to(getattr(torch, str(saved))).save_pretrained(folder)
            loaded = transformers.BertModel.from_pretrained(folder).dtype
        if self._by_user and loaded != self._network.dtype:  # that code has chosen a dtype of its own
            return {"saved": None, "loaded": None}
        return {"saved": saved, "loaded": str(loaded).rpartition(".")[2], "in use": self._by_user}


def _set(holder: Any, path: str, value: Any) -> None:
    name, _, deeper = path.partition(".")
    if deeper:
        inner = holder.get(name) if isinstance(holder, dict) else getattr(holder, name, None)
        if inner is None:
            inner = {}
            _set(holder, name, inner)
        _set(inner, deeper, value)
    elif not isinstance(holder, dict):
        setattr(holder, name, value)
    elif value is None:
        holder.pop(name, None)
    else:
        holder[name] = value


def _replacing(module: Any, old: Any, new: Any) -> Any:
    if module is old or module is None or not any(inner is old for inner in module.modules()):
        return new if module is old else module
    made = shallow_copy(module)
    made._modules.update({name: _replacing(child, old, new) for name, child in module._modules.items()})
    return made


class Generation(Stage):
    def __init__(self, model: Any, decode: Callable[[list[int]], str | None]) -> None:
        self._model, self._decode = model, decode

    def settings(self) -> dict[str, Any]:
        config = self._model.generation_config
        found = plain({**vars(config), **effective_settings(config)})
        return {
            name: v for name, v in found.items() if not name.startswith("_") and name not in _NOT_SETTINGS
        }

    def changed(self, settings: dict[str, Any]) -> Generation:
        model = shallow_copy(self._model)
        model.generation_config = copy.deepcopy(model.generation_config)
        vars(model.generation_config).update(settings)
        return Generation(model, self._decode)

    def ask_generate(self, forced: int | None, inputs: dict[str, Any]) -> dict[str, Any]:
        """A few tokens under a fixed seed. With `forced`, the model is made to pick that token each time."""
        torch, transformers = sys.modules["torch"], sys.modules["transformers"]
        model = self.changed({})._model  # `generate` leaves things on it

        def force(_: Any, scores: Any) -> Any:
            scores = torch.full_like(scores, -float("inf"))
            scores[:, forced] = 0
            return scores

        given = {name: torch.tensor(value, device=model.device) for name, value in inputs.items()}
        given = {name: x.to(model.dtype) if x.is_floating_point() else x for name, x in given.items()}
        options: dict[str, Any] = {"max_new_tokens": _NEW_TOKENS}
        if forced is not None:
            options = {"max_new_tokens": 3, "logits_processor": transformers.LogitsProcessorList([force])}
        made = model.generate(**given, **options)
        ids = getattr(made, "sequences", made)[0].tolist()
        if not model.config.is_encoder_decoder:
            ids = ids[given["input_ids"].shape[1] :]
        return {"ids": ids, "tokens": self._decode(ids)}
