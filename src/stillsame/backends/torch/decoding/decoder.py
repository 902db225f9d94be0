"""Runs a model and a decoding loop side by side, and leaves both as found."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property, partial
from types import FunctionType
from typing import Any

import torch
from torch import nn

from stillsame.backends.torch import private
from stillsame.backends.torch.arrays import dtype_name
from stillsame.backends.torch.branch import Branch, attempt, modes_of, set_mode, set_modes
from stillsame.backends.torch.decoding.plain import PlainModel
from stillsame.backends.torch.decoding.pretrained import PretrainedModel, generating_part, tokenizer_of
from stillsame.backends.torch.decoding.recording import HalfPrecision, Recording
from stillsame.backends.torch.decoding.values import as_array, tokens_in
from stillsame.backends.torch.float64.precision import Precision
from stillsame.backends.torch.run import sources
from stillsame.backends.torch.state import reachable
from stillsame.backends.torch.state.generators import is_generator, seeded
from stillsame.backends.torch.state.placement import Placement
from stillsame.backends.torch.state.snapshot import restored
from stillsame.core.capabilities.decoding import (
    Decoder,
    LayerResult,
    Logits,
    LoopFailed,
    Request,
    Rounded,
    Setup,
    Tokens,
    Watch,
    Watched,
)
from stillsame.core.runner import Inputs, Plan
from stillsame.core.state import in_training
from stillsame.errors import NothingToCheck, StepFailed, UsageError
from stillsame.portable.reachable import closure_of

_TOKENS_A_BATCH = 256


@contextmanager
def open_decoder(request: Request) -> Iterator[Decoder]:
    if isinstance(request.prompt, Inputs) and generating_part(request.model) is None:
        raise NothingToCheck("the model is not a transformers model that generates; see check_generation")
    private.require_basics()
    # Restored once, after all texts: a sampler's private generator must run on from each to the next.
    # The partial is never called; it lets the snapshot reach the modules behind both.
    both = Branch(partial(print, request.model, request.generate))
    with both.restoring(), restored(_generators_behind(request.generate)), torch.no_grad():
        yield TorchDecoder(request)


class TorchDecoder:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._modules = reachable.named_modules(request.model)
        self._placement = Placement.of(self._modules.values())
        self._given = self._prompt()
        self._model: PlainModel | PretrainedModel
        if generating_part(request.model) is not None:
            self._model = PretrainedModel(request, self._given, self._placement.device)
        else:
            assert not isinstance(self._given, Inputs)
            self._model = PlainModel(request, self._given, self._placement.device)
        self._loop_dtypes: set[torch.dtype] | None = None

        training = in_training(modes_of(self._modules))
        with restored([request.model, *self._modules.values()]) as found:
            set_mode(request.model, training=False)
            self._as_found = found.retaken()
        with self._reference():
            self._model.prepare(self._start_afresh)
        notes = self._model.notes
        if request.generate is None and training:
            set_mode(request.model, training=False)
            notes.append("The model is in training mode; decoding was checked in eval mode.")
        self.setup = Setup(
            self._model.prompt,
            self._model.config,
            own_loop=request.generate is None,
            source=sources.definition(request.generate or request.model.generate),
            parameters=sum(
                0 if torch.nn.parameter.is_lazy(p) else p.numel()
                for m in self._modules.values()
                for p in m.parameters(recurse=False)
            ),
            training=training and request.generate is not None,
            notes=tuple(notes),
        )

    @cached_property
    def _tokenizer(self) -> Any:
        given = self._request.tokenizer
        return tokenizer_of(self._request.model) if given is None else given

    def _prompt(self) -> Tokens | Inputs:
        prompt = self._request.prompt
        if isinstance(prompt, Inputs):
            return prompt
        if isinstance(prompt, str):
            if self._tokenizer is None:
                raise UsageError(
                    "the prompt is text, but the model has no tokenizer. Pass tokenizer=, or token ids."
                )
            prompt = self._tokenizer.encode(prompt)
        ids = tokens_in(getattr(prompt, "ids", prompt))
        if ids is None:
            raise UsageError(
                f"the prompt is a {type(prompt).__name__} but not one row of token ids. Pass a list of ints."
            )
        if not ids or min(ids) < 0:
            problem = f"holds the id {min(ids)}" if ids else "is empty"
            raise UsageError(f"the prompt {problem}. Give one or more token ids, none below 0.")
        return ids

    @contextmanager
    def _reference(self) -> Iterator[None]:
        """The model as it was found, in eval mode, whatever the loop has since kept in it."""
        with restored(self._as_found.objects):
            self._start_afresh()
            yield

    def _start_afresh(self) -> None:
        self._as_found.restore()
        Branch(self._request.model, self._request.reset).prepare(Inputs())

    def logits(self, texts: Sequence[Tokens], last: Sequence[int]) -> list[Logits]:
        by_length: dict[int, list[int]] = {}
        for index, text in enumerate(texts):
            by_length.setdefault(len(text), []).append(index)
        found: dict[int, Logits] = {}
        with self._reference():
            for length, group in by_length.items():
                size = max(1, _TOKENS_A_BATCH // length) if self._model.batches else 1
                for batch in (group[start : start + size] for start in range(0, len(group), size)):
                    outputs = attempt(self._model.forward, [texts[index] for index in batch])
                    found.update(
                        (i, as_array(rows[-last[i] :])) for i, rows in zip(batch, outputs, strict=True)
                    )
                    self._start_afresh()
        return [found[index] for index in range(len(texts))]

    def rounded(self, text: Tokens, last: int) -> Rounded:
        def run(*contexts: Any) -> torch.Tensor:
            with self._reference(), ExitStack() as stack:
                for context in contexts:
                    stack.enter_context(context)
                return attempt(self._model.forward, [text])[0][-last:]

        coarse = run()
        own = self._placement.dtype or coarse.dtype
        dtype = max({own, coarse.dtype, *(self._loop_dtypes or ())}, key=lambda d: torch.finfo(d).eps)
        if dtype not in (own, coarse.dtype):
            try:
                device = self._placement.device or torch.device("cpu")
                coarse = run(torch.autocast(device.type, dtype))
            except StepFailed:
                pass  # the cast of the logits below is then all that is measured
        try:
            exact = as_array(run(private.without_compilation(), Precision(Plan("float64"), own).active()))
        except StepFailed:
            exact = None
        return Rounded(as_array(coarse.to(dtype)), exact, dtype_name(dtype))

    def generate(self, seed: int, count: int) -> list[Tokens]:
        with self._looping(seed):
            if self._request.generate is None:
                return self._model.generate(count)
            return [self._users_text(self._request.generate) for _ in range(count)]

    @contextmanager
    def _looping(self, seed: int) -> Iterator[None]:
        try:
            with seeded(seed):
                yield
        except UsageError:
            raise
        except Exception as error:
            raise LoopFailed(sources.failure_of(error, self._modules)) from error

    def _users_text(self, generate: Callable[[list[int]], object]) -> Tokens:
        assert not isinstance(self._given, Inputs)
        Branch(self._request.model, self._request.reset).prepare(Inputs())
        half = HalfPrecision() if self._loop_dtypes is None else None
        with half or nullcontext():
            returned = generate(list(self._given))
        if half is not None:
            self._loop_dtypes = half.dtypes
        if (text := tokens_in(returned)) is None:
            raise UsageError(
                f"generate returned a {type(returned).__name__} that is not one row of token ids. "
                "Return the prompt's ids and the new ones as one list."
            )
        return self._model.whole(text)

    @cached_property
    def _watched_module(self) -> nn.Module | None:
        """The module whose output is the logits. A function may do more to what its module gives."""
        root: nn.Module | None = self._model.root
        if root is None or isinstance(root, torch.jit.ScriptModule):
            return None
        recording = Recording(self._modules, root)
        with self._reference(), recording.attached():
            logits = as_array(attempt(self._model.forward, [self._model.prompt])[0][-1])
        seen = recording.passes[-1].logits[-1, -1] if recording.passes else None
        return root if seen is not None and seen.tobytes() == logits.tobytes() else None

    def watch(self, how: Watch) -> Watched | None:
        root, model = self._watched_module, self._model
        if root is None or (how.own_loop and not isinstance(model, PretrainedModel)):
            return None
        recording, modes = Recording(self._modules, root), modes_of(self._modules)
        with ExitStack() as stack:
            if how.own_loop:
                stack.enter_context(self._reference())
            elif how.in_eval_mode:
                stack.callback(set_modes, self._request.model, modes)
                set_mode(self._request.model, training=False)
            stack.enter_context(recording.attached(how.layers_of_pass, how.position))
            if how.own_loop and isinstance(model, PretrainedModel):
                with self._looping(how.seed):
                    text = model.step_by_step(padded=how.padded, cached=how.cached)
            else:
                (text,) = self.generate(how.seed, 1)
        return None if text is None else Watched(text, recording.passes, recording.complete)

    def layers(self, text: Tokens) -> list[LayerResult]:
        if self._watched_module is None:
            return []
        recording = Recording(self._modules, self._watched_module)
        with self._reference(), recording.attached(layers_of_pass=0):
            attempt(self._model.forward, [text])
        return recording.passes[0].layers

    def spelling(self, token: int) -> str | None:
        try:
            return None if self._tokenizer is None else str(self._tokenizer.decode([token]))
        except Exception:  # an id that the tokenizer does not know
            return None


def _generators_behind(function: object) -> list[Any]:
    """Private generators that a loop reaches through closures and globals, where no snapshot looks."""
    found, seen, pending = [], set(), [function]
    while pending:
        for value in reachable.everything([pending.pop()]):
            if id(value) in seen:
                continue
            seen.add(id(value))
            if is_generator(value):
                found.append(value)
            elif isinstance(value, FunctionType) and isinstance(inner := inspect.unwrap(value), FunctionType):
                if "site-packages" in inner.__code__.co_filename and value is not function:
                    continue
                named = (inner.__globals__.get(name) for name in inner.__code__.co_names)
                pending += [*closure_of(inner).values(), *named, *(inner.__defaults__ or ())]
    return found
