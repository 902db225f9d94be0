"""A language model and a loop that decodes from it, for the `generation` check."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import NotApplicable, UsageError, raise_if_out_of_resources
from ..portable import reachable
from ..portable.constants import WideConstants
from ..portable.values import leaf_of
from . import pretrained, sources
from .facts import placement, size_of
from .running import in_float64
from .snapshot import WorkerSnapshot
from .stage import ModelInState, SavedState, set_mode

_NEW_TOKENS = 16
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "typical_p")


class WorkerDecoder:
    """The loop's state runs on from text to text. Texts are scored by the model as found, in eval mode."""

    def __init__(self, runner: ModelInState, prompt: list[int], settings: dict[str, Any]) -> None:
        framework, model = runner.framework, runner.model
        self._framework, self._prompt, self._settings = framework, prompt, settings
        self._modules = runner.enter()
        self._generate = runner.stage.target.get("generate")
        self._config = pretrained.generation_config(model)
        if self._generate is None and self._config is None:
            raise NotApplicable(
                "with --python, it needs the target's `generate` or a decoder-only transformers model"
            )
        self._dtype, self._device = placement(framework, self._modules)
        # eval() never reaches a module in a plain list or dict, so that one's mode says nothing.
        reached = (m for path, m in self._modules.items() if "[" not in path or "" not in self._modules)
        self._training = any(map(framework.is_training, reached))
        set_mode(framework, model, False)
        self._reference = replace(
            runner, state=SavedState(model, WorkerSnapshot(framework, model, runner.state.snapshot))
        )
        self._loop = runner if self._generate else self._reference
        self._keeps_state = True
        self._form = self._row
        self._find_form()
        self._keeps_state = self._reference.leave()

    def setup(self) -> dict[str, Any]:
        held = reachable.held_in(self._framework, self._modules).values()
        notes = ["The model is in training mode; decoding was checked in eval mode."] * (
            self._training and not self._generate
        )
        if not self._generate:
            notes.append("With --python, only the text of the model's own generate is checked.")
        config = {**(self._config or {}), "max_new_tokens": None if self._generate else self._new_tokens()}
        return {
            "config": json.dumps(config, default=str),
            "own_loop": self._generate is None,
            "source": sources.definition(self._framework, self._generate or self._reference.model.generate),
            "parameters": sum(size_of(item.tensor) for item in held if item.role == "parameter"),
            "training": self._training and self._generate is not None,
            "notes": notes,
        }

    def _row(self, ids: list[int]) -> Any:
        return self._framework.tensor(np.array([ids], np.int64), self._framework.index_dtype, self._device)

    def _find_form(self) -> None:
        """By experiment: how the model takes its ids."""

        def last_logits(form: Callable[[list[int]], Any], ids: list[int]) -> Any:
            self._form = form  # type: ignore[assignment]
            return self.logits([ids], [1])[0]

        def column(ids: list[int]) -> Any:
            return self._row(ids).reshape((-1, 1))

        def reads_context(form: Callable[[list[int]], Any]) -> bool:
            return not np.array_equal(*(last_logits(form, [first, self._prompt[-1]]) for first in (0, 1)))

        errors = []
        forms: list[Callable[[list[int]], Any]] = [
            self._row,
            lambda ids: np.array([ids]),
            list,
            lambda ids: self._row(ids)[0],
        ]
        for form in forms:
            try:
                last_logits(form, self._prompt)
                break
            except Exception as error:
                raise_if_out_of_resources(error)
                errors.append(sources.told(error))
        else:
            raise UsageError(
                f"the model cannot score the prompt ({errors[0][:160]}). Check the prompt's ids, and give a "
                "model or function from ids [batch, length] to logits [batch, length, vocabulary]."
            )
        with suppress(Exception):  # a model that takes time first sees a row as a batch of one-token texts
            if not errors and self._modules and not reads_context(form) and reads_context(column):
                form = column
        self._form = form  # type: ignore[assignment]

    def _scored(self, ids: list[int], last: int) -> tuple[Any, str]:
        self._reference.reset()
        found = self._logits_in(self._framework.call(self._reference.model, (self._form(ids),), {}))
        if found is None:
            raise TypeError("it returns no logits")
        if found[1].size // found[1].shape[-1] not in (1, len(ids)):
            raise TypeError(f"it returns the shape {list(found[1].shape)} for {len(ids)} ids")
        return found[1].reshape(-1, found[1].shape[-1])[-last:].astype(np.float32), found[2]

    def _logits_in(self, output: Any) -> Any:
        output = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
        if isinstance(output, (tuple, list)) and not (output and isinstance(output[0], (float, list))):
            return next(filter(None, map(self._logits_in, output)), None)  # (logits, cache) or (loss, logits)
        leaf = leaf_of(self._framework, np.array(output) if isinstance(output, list) else output)
        return leaf if leaf and leaf[0] == "array" and leaf[1].dtype.kind == "f" and leaf[1].ndim else None

    def logits(self, texts: list[list[int]], last: list[int]) -> list[Any]:
        found: list[Any] = []
        for text, count in zip(texts, last):
            if self._keeps_state or not found:  # putting a large model back costs as much as running it
                self._reference.enter()
            found.append(self._scored(text, count)[0])
        return found

    def rounded(self, text: list[int], last: int) -> list[Any]:
        self._reference.enter()
        coarse, dtype = self._scored(text, last)
        if self._dtype in ("float16", "bfloat16"):
            dtype = self._dtype
        exact, modules = None, self._reference.enter()
        constants = WideConstants(self._dtype or dtype, None, None)
        with suppress(Exception), in_float64(self._framework, self._reference.model, modules, constants):
            exact = self._scored(text, last)[0]
        return [coarse, exact, dtype]

    def generate(self, seed: int, count: int) -> dict[str, Any]:
        """The texts, or else how the loop failed."""
        loop = replace(self._loop, seed=seed)
        loop.enter()
        try:
            texts = [self._text(loop) for _ in range(count)]
        except UsageError:
            raise
        except Exception as error:
            return {"failure": sources.failure_of(self._framework, error, self._modules)}
        self._loop = replace(
            loop,
            state=SavedState(loop.model, WorkerSnapshot(self._framework, loop.model, loop.state.snapshot)),
        )
        return {"texts": texts}

    def _text(self, loop: ModelInState) -> list[int]:
        loop.reset()
        given = self._generate or self._own_text
        returned = self._framework.call(lambda: given(list(self._prompt)), (), {})
        ids = self._numbers(getattr(returned, "sequences", returned))
        ids = ids[0] if isinstance(ids, list) and len(ids) == 1 and isinstance(ids[0], list) else ids
        if not isinstance(ids, list) or not all(
            type(i) in (int, float) and float(i).is_integer() for i in ids
        ):
            raise UsageError(
                f"generate returned a {type(returned).__name__} that is not one row of token ids. "
                "Return the prompt's ids and the new ones as one list."
            )
        return list(map(int, ids))  # MXNet keeps ids as floats

    def _numbers(self, value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return list(map(self._numbers, value))
        leaf = leaf_of(self._framework, value)
        return leaf[1].tolist() if leaf and leaf[0] == "array" else None

    def _new_tokens(self) -> Any:
        positions = getattr(self._reference.model.config, "max_position_embeddings", None) or np.inf
        return self._settings.get("max_new_tokens", max(1, min(_NEW_TOKENS, positions - len(self._prompt))))

    def _own_text(self, prompt: list[int]) -> Any:
        options = {**self._settings, "max_new_tokens": self._new_tokens(), "num_return_sequences": 1}
        if not options.get("do_sample", (self._config or {}).get("do_sample")):
            options = {name: value for name, value in options.items() if name not in _SAMPLING}
        elif "temperature" in options:
            options["temperature"] = float(options["temperature"])
        return self._reference.model.generate(
            self._row(prompt), attention_mask=self._row([1] * len(prompt)), **options
        )
