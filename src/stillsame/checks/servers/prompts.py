"""Puts prompts to a server in a form that it takes, and reads its answers as the reference's token ids."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from stillsame.backends.servers.server import Completion, Prompt, Server, Step
from stillsame.core.capabilities.decoding import Tokens
from stillsame.errors import StepFailed, one_line


class Written(NamedTuple):
    prompt: Tokens
    steps: list[Step]
    """With ids for tokens. Where the server gives text alone, `top` is empty."""

    @property
    def text(self) -> tuple[Tokens, int]:
        return (*self.prompt, *(int(step.token) for step in self.steps)), len(self.prompt)


@dataclass(frozen=True)
class Translator:
    server: Server
    tokenizer: Any
    vocabulary: int

    def prompt(self, ids: Sequence[int]) -> Prompt:
        if self.server.takes_ids:
            return list(ids)
        added = self.tokenizer("")["input_ids"]
        return self._decoded(ids[len(added) :] if list(ids[: len(added)]) == added else ids)

    def ids(self, prompt: Prompt) -> Tokens:
        """As the reference's own tokenizer and template would read it."""
        if not isinstance(prompt, str):
            return tuple(prompt)
        if not self.server.chats_only:
            return tuple(self.tokenizer(prompt)["input_ids"])
        try:
            chat = [{"role": "user", "content": prompt}]
            return self._split(
                self.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
            )
        except Exception as error:  # a template may raise anything
            raise StepFailed(
                f"the server takes chats alone, and the model does not ({one_line(error, 120)})"
            ) from error

    def written(self, prompt: Prompt, answer: Completion) -> Written | None:
        """None if it is not known which tokens the server read and wrote."""
        ids = self.ids(prompt)
        if answer.read not in (None, len(ids)):
            bos = self.tokenizer.bos_token_id
            ids = ids[1:] if ids[0] == bos and (answer.read or 0) < len(ids) else (bos, *ids)
            if answer.read != len(ids) or None in ids:
                return None
        steps = self._known(answer.steps) if answer.steps else self._retokenized(ids, answer)
        return Written(ids, steps) if steps else None

    def _known(self, steps: Sequence[Step]) -> list[Step]:
        known = []
        for step in steps:
            top = {token: x for other, x in step.top.items() if (token := self._id(other)) is not None}
            if (chosen := self._id(step.token)) is None or len(top) < 2:
                break
            known.append(Step(chosen, dict(top.items())))
        return known

    def _id(self, token: int | str) -> int | None:
        found = self._by_spelling.get(token, -1) if isinstance(token, str) else token
        return found if 0 <= found < self.vocabulary else None

    @cached_property
    def _by_spelling(self) -> dict[str, int]:
        """After another token, since some tokenizers drop the space that starts a text."""
        before, numbers = list(self._split("a")), range(min(len(self.tokenizer), self.vocabulary))
        texts = self.tokenizer.batch_decode(
            [[*before, n] for n in numbers], clean_up_tokenization_spaces=False
        )
        start, times = len(self._decoded(before)), Counter(texts)
        return {
            t[start:]: n for n, t in enumerate(texts) if times[t] == 1 and "\ufffd" not in t and t[start:]
        }

    def _retokenized(self, prompt: Tokens, answer: Completion) -> list[Step]:
        """A model can write one text in several ways. The count shows if it was not the tokenizer's."""
        before = self._split(start := self._decoded(prompt))
        whole = self._split(start + answer.text)
        new = whole[len(before) :]
        usual = whole[: len(before)] == before and answer.written in (None, len(new))
        return [Step(token, {}) for token in new] if usual and "\ufffd" not in answer.text else []

    def _split(self, text: str) -> Tokens:
        return tuple(self.tokenizer(text, add_special_tokens=False)["input_ids"])

    def _decoded(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))
