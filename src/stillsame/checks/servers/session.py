"""Puts prompts to a server, and measures how far it is from itself."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from stillsame.backends.servers.server import Completion, Prompt, Server
from stillsame.checks.servers.agreement import Agreement, of_completions, of_steps, of_vectors
from stillsame.core.progress import announce

AT_ONCE = 4
# Engines read a prompt of this many tokens, or characters, with other kernels than they write with.
REREAD_TOKENS, _REREAD_CHARACTERS = 96, 400
_REREAD_PROMPTS, _REREAD_STEPS = 3, 4
_REPEATED_TOKENS = 12


@dataclass(frozen=True)
class OwnNoise:
    """The same questions, asked in other ways."""

    repeated: Agreement
    reread: Agreement | None
    """Tokens that it wrote, read again as part of a prompt: other kernels, and no cache."""
    together: Agreement | None

    @property
    def size(self) -> float:
        repeated = self.repeated.typical if self.repeated.gap is None else self.repeated.gap
        # The median: a text that is read again may fall into other tokens.
        return max(repeated, self.reread.typical if self.reread else 0.0)


def one_by_one(
    server: Server, prompts: Sequence[Prompt], count: int, activity: str, *, drawn: bool = False
) -> list[Completion]:
    found = []
    for number, prompt in enumerate(prompts):
        announce(activity, number, len(prompts))
        found.append(server.complete(prompt, count, number + 1 if drawn else None))
    return found


def at_once(server: Server, prompts: Sequence[Prompt], count: int) -> list[Completion]:
    found: list[Completion] = []
    pool = ThreadPoolExecutor(AT_ONCE)
    try:
        for pending in [pool.submit(server.complete, prompt, count) for prompt in prompts]:
            announce(f"sending {AT_ONCE} requests at a time", len(found), len(prompts))
            found.append(pending.result())
    finally:  # after an error or Ctrl-C, the rest is not sent
        pool.shutdown(wait=False, cancel_futures=True)
    return found


def own_noise(
    server: Server,
    prompts: Sequence[Prompt],
    answers: Sequence[Completion],
    count: int,
    *,
    concurrent: bool,
    rereads: int = _REREAD_PROMPTS,
) -> OwnNoise:
    count = min(count, _REPEATED_TOKENS) if any(answer.steps for answer in answers) else count
    again = one_by_one(server, prompts, count, "measuring the server's own noise")
    # A lone prompt is sent several times, so that there are several requests.
    times = -(-AT_ONCE // len(prompts))
    together = at_once(server, [*prompts] * times, count) if concurrent else None
    return OwnNoise(
        of_completions(answers, again),
        _reread_joined(server, prompts, rereads) if any(answer.steps for answer in answers) else None,
        None if together is None else of_completions([*answers] * times, together),
    )


def _reread_joined(server: Server, prompts: Sequence[Prompt], total: int) -> Agreement | None:
    joined: list[Prompt] = []
    room = (server.context or 2**30) // 2
    for start in range(total):
        parts = itertools.islice(itertools.cycle(prompts), start * len(prompts) // total, None)
        if isinstance(prompts[0], str):
            text = " ".join(map(str, itertools.islice(parts, _REREAD_CHARACTERS)))
            joined.append(text[: min(room, _REREAD_CHARACTERS + start)].rstrip())
        else:
            tokens = (int(token) for part in parts for token in part)
            joined.append(list(itertools.islice(tokens, min(room, REREAD_TOKENS + start))))
    return reread(
        server, joined, one_by_one(server, joined, _REREAD_STEPS + 1, "measuring the server's own noise")
    )


def reread(server: Server, prompts: Sequence[Prompt], answers: Sequence[Completion]) -> Agreement | None:
    if server.chats_only:
        return None
    places = [
        (n, row) for row, answer in enumerate(answers) for n in range(1, len(answer.steps))[-_REREAD_STEPS:]
    ]
    pairs = []
    for done, (n, row) in enumerate(places):
        announce("measuring the server's own noise", done, len(places))
        prompt, answer = prompts[row], answers[row]
        before = [step.token for step in answer.steps[:n]]
        longer = (
            prompt + "".join(map(str, before)) if isinstance(prompt, str) else [*prompt, *map(int, before)]
        )
        found = server.complete(longer, 1)
        same_tokens = answer.read is None or found.read == answer.read + n
        if same_tokens and found.steps and min(len(found.steps[0].top), len(answer.steps[n].top)) > 1:
            pairs.append((answer.steps[n], found.steps[0]))
    return of_steps(pairs) if pairs else None


def embedded(server: Server, texts: Sequence[str], *, concurrent: bool) -> tuple[list[list[float]], OwnNoise]:
    def singly(activity: str) -> list[list[float]]:
        vectors = []
        for number, text in enumerate(texts):
            announce(activity, number, len(texts))
            vectors += server.embed([text])
        return vectors

    first = singly("asking for embeddings")
    noise = OwnNoise(of_vectors(first, singly("measuring the server's own noise")), None, None)
    return first, replace(noise, together=of_vectors(first, server.embed(texts))) if concurrent else noise
