"""Keeps the ranks in step: rank 0 leads, the others serve it, and all end the same way."""

from __future__ import annotations

import math
import pickle
import re
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from stillsame.backends.distributed.protocol import Mailbox
from stillsame.errors import (
    NotApplicable,
    NothingToCheck,
    OutOfResources,
    StepFailed,
    Unsupported,
    UsageError,
    one_line,
)
from stillsame.wording import listing

T = TypeVar("T")
Held = dict[Any, Any]
"""What one rank keeps between requests, under keys that are the same on all."""

TIMEOUT_VARIABLE = "STILLSAME_RANK_TIMEOUT"
_EXPECTED = (Unsupported, OutOfResources, UsageError, NothingToCheck, NotApplicable, StepFailed)
_LEFT_WAITING = re.compile(
    r"Timed out waiting|operation timeout|Connection (closed|reset) by peer|pair closure"
)


class RankFailed(RuntimeError):
    """A rank raised or fell silent, so the others could not go on."""


class _Raised(NamedTuple):
    kind: type[Exception]
    text: str


def named(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {listing(map(str, ranks), limit=8)}"


class Team:
    """Rank 0's handle on all the ranks, itself included."""

    def __init__(self, mailbox: Mailbox, held: Held) -> None:
        self._mailbox, self.held = mailbox, held
        self.ranks = range(mailbox.size)

    def each(self, work: Callable[..., T], *arguments: object) -> list[T]:
        """`work(held, *arguments)` on every rank at once. It must be a function that pickle can name."""
        return self.each_with(work, [arguments] * len(self.ranks))

    def each_with(self, work: Callable[..., T], arguments: Sequence[tuple[object, ...]]) -> list[T]:
        """Likewise, with other arguments for each rank."""
        for rank, request in enumerate([_packed((work, own)) for own in arguments[1:]], start=1):
            self._mailbox.send(rank, request)
        own = _answer(work, self.held, arguments[0])
        # A rank that waits in a collective needs one timeout to learn that nobody will come.
        answers = [own, *self.replies(2 * self._mailbox.timeout, own)]
        raised = {rank: answer for rank, answer in enumerate(answers) if isinstance(answer, _Raised)}
        if raised:
            self.require_in_step({rank: error.text for rank, error in raised.items()})
            kind, text = next(iter(raised.values()))
            ranks = [rank for rank, error in raised.items() if error.text == text]
            everywhere = len(ranks) == len(self.ranks) and kind is not RankFailed
            raise kind(text if everywhere else f"on {named(ranks)}: {text}")
        return answers

    def replies(self, seconds: float, own: object = None) -> list[Any]:
        end = time.monotonic() + seconds
        found = {rank: self._mailbox.receive(rank, end - time.monotonic()) for rank in self.ranks[1:]}
        if silent := [rank for rank, reply in found.items() if reply is None]:
            cause = f" Before that, rank 0 raised {own.text}." if isinstance(own, _Raised) else ""
            raise RankFailed(_silent(silent, seconds) + cause)
        return [pickle.loads(reply) for reply in found.values() if reply is not None]

    def require_in_step(self, errors: Mapping[int, str]) -> None:
        """After a collective has timed out, its process group is of no more use."""
        waiting = [rank for rank, error in errors.items() if _LEFT_WAITING.search(error)]
        if not waiting:
            return
        causes = [f"rank {rank} raised {error}" for rank, error in errors.items() if rank not in waiting]
        absent = [rank for rank in self.ranks if rank not in errors]
        cause = listing(causes, limit=3) or (
            f"{named(absent)} left out a collective" if absent else "the ranks' collectives do not match"
        )
        raise RankFailed(
            f"{cause}, so {named(waiting)} gave up waiting after {self._mailbox.timeout:g} s. "
            "The process group cannot be used any more."
        )


def together(mailbox: Mailbox, held: Held, call: str, lead: Callable[[Team], T]) -> T:
    """Run `lead` on rank 0. Every rank returns its result, or raises."""
    if mailbox.rank:
        served: T = _serve(mailbox, held, call)
        return served
    team = Team(mailbox, held)
    try:
        calls = team.replies(mailbox.timeout)
        if others := [rank for rank, theirs in enumerate(calls, start=1) if theirs != call]:
            raise UsageError(
                f"rank 0 called {call}, but rank {others[0]} called {calls[others[0] - 1]}. "
                "Make the same call on every rank."
            )
        team.each(_welcome)
        result = lead(team)
        ending = _packed((None, result))
    except BaseException as error:
        kind, text = _described(error)
        text = text if isinstance(error, (RankFailed, *_EXPECTED)) else f"rank 0 raised {text}"
        ending = _packed((None, _Raised(kind, text)))
        raise
    finally:
        for rank in team.ranks[1:]:
            mailbox.send(rank, ending)
    return result


def _serve(mailbox: Mailbox, held: Held, call: str) -> Any:
    mailbox.send(0, _packed(call))
    patience = 2 * mailbox.timeout  # rank 0 may come late, and then wait for a rank that comes later
    while (message := mailbox.receive(0, patience)) is not None:
        patience = math.inf  # judging takes as long as it takes
        try:
            work, content = pickle.loads(message)
            reply = b"" if work is None else _packed(_answer(work, held, content))
        except Exception as error:
            mailbox.send(0, _packed(_described(error)))
            continue
        if work is None and isinstance(content, _Raised):
            raise content.kind(content.text)
        if work is None:
            return content
        mailbox.send(0, reply)
    raise RankFailed(_silent([0], patience))


def _welcome(held: Held) -> None:
    """Tells the others that rank 0 has come."""


def _answer(work: Callable[..., Any], held: Held, arguments: tuple[object, ...]) -> Any:
    try:
        return work(held, *arguments)
    except Exception as error:
        return _described(error)


def _described(error: BaseException) -> _Raised:
    kind = next((kind for kind in (RankFailed, *_EXPECTED) if isinstance(error, kind)), None)
    return _Raised(kind, str(error)) if kind else _Raised(RankFailed, one_line(error))


def _packed(content: object) -> bytes:
    try:
        return pickle.dumps(content, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise UsageError(
            f"the inputs cannot be sent to the other ranks ({one_line(error, 160)}). "
            "Pass tensors and plain values, and close over the rest in a function that calls the model."
        ) from error


def _silent(ranks: list[int], seconds: float) -> str:
    return (
        f"{named(ranks)} did not answer within {seconds:g} s. Every rank must make the same call; "
        f"if one is only slow, raise {TIMEOUT_VARIABLE}."
    )
