"""Chooses the inputs to try, stops at the first that shows a difference, and makes that one small."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from stillsame.checks.length.cases import Batch
from stillsame.checks.length.limits import Limit, Limits
from stillsame.comparison.result import Result
from stillsame.core.progress import announce
from stillsame.wording import count, listing

SEARCH_SECONDS = 60
# What a default run spends on one length, by whether the configs differ in it. They are counts and not
# times, so that one command gives one verdict on any machine.
_MOST_PRODUCTS = {False: 5e10, True: 5e11}
_MOST_TOKENS = {False: 2_100, True: 4_200}
_MOST_OUTPUTS = {False: 2**25, True: 2**27}
# Enough to confirm that a difference starts at a length that a config names.
_DEFAULT_NARROWINGS = 4
_BATCH_SIZES = (2, 5, 8, 17, 33)
_SHORT = 8

Judge = Callable[[Batch], Result]
"""Skipped for inputs that the models do not take."""


@dataclass(frozen=True)
class Case:
    words: str
    """Completes "differs ..."."""
    batch: Callable[[], Batch]
    length: int | None = None
    rows: int | None = None
    """Either is set where the case is one of a range that can be narrowed down."""
    decodes: bool = False


@dataclass
class Search:
    batch: Batch
    """The two agree on this one."""
    judge: Judge
    decode: Judge | None
    """Judges them token by token from their caches, where both can do that."""
    limits: Limits
    outputs_a_token: float
    further: bool
    max_length: int | None
    reached: int = 0
    """The longest text that both ran."""
    _tried: dict[Case, Result] = field(default_factory=dict)
    _left: list[str] = field(default_factory=list)
    _started: float = field(default_factory=time.monotonic)
    _rate: float = 0.0
    """Seconds for each value of the main input, in the last case."""

    def run(self) -> Result:
        unreached = [limit for limit in self._limits if not self._affordable(limit)]
        for case in self._default_cases(unreached):
            if _differs(self._try(case)):
                return self._found(case)
        for case in self._further_cases() if self.further else ():
            if not self._has_time_for(case):
                self._left.append(case.words)
            elif _differs(self._try(case)):
                return self._found(case)
        return self._none_found([limit for limit in unreached if limit.value >= self.reached])

    @property
    def _limits(self) -> list[Limit]:
        return [limit for limit in self.limits.named if self.batch.is_text and limit.length > self._own]

    @property
    def _own(self) -> int:
        return self.batch.shape[1] if len(self.batch.shape) > 1 else 0

    def _affordable(self, limit: Limit) -> bool:
        if self.max_length is not None:
            return limit.value < self.max_length or limit.length <= self.max_length
        products = self.limits.products(limit.length, self.outputs_a_token)
        return products <= _MOST_PRODUCTS[limit.differs] and limit.length <= self._fits(limit.differs)

    def _fits(self, wanted: bool) -> int:
        """The longest input that is safe for memory, where the user names none."""
        return min(_MOST_TOKENS[wanted], int(_MOST_OUTPUTS[wanted] / max(self.outputs_a_token, 1)))

    def _default_cases(self, unreached: list[Limit]) -> Iterator[Case]:
        batch = self.batch
        if batch.shape[0] > 1:
            yield Case("with one row alone", partial(batch.with_rows, 1))
        if batch.real is not None and (other := batch.padded_on_the_other_side()):
            yield Case(f"with {'left' if batch.real[:, 0].all() else 'right'} padding", lambda: other)
        if self.limits.segments > 1 and (pairs := batch.in_two_segments()):
            yield Case("with a second segment", lambda: pairs)
        for limit in self._limits:
            if limit not in unreached:
                yield self._of_length(min(limit.length, self.max_length or limit.length))

    def _further_cases(self) -> Iterator[Case]:
        """Cheap ones first, as the time may run out."""
        batch = self.batch
        longest = min(filter(None, [self.max_length or self._fits(True), self.limits.longest]))
        if self.decode is not None:
            for length in sorted({self._own, max(self.reached, self._own)}):
                words = f"when decoding from the cache at {count(length, 'token')}"
                yield Case(words, partial(batch.one_row, length), decodes=True)
        if axes := batch.image_axes:
            height, width = (batch.shape[axis] for axis in axes)
            for down, across in ((2, 2), (2, 4), (4, 2), (4, 8), (8, 4), (6, 6)):
                for odd in (0, 1):
                    size = max(1, height * down // 4) + odd, max(1, width * across // 4) + odd
                    yield Case("on an image of {}x{}".format(*size), partial(_image, batch, axes, size))
        lengths = {1, 2, _SHORT - 1, longest, *(2**power + 1 for power in range(4, 20))}
        lengths |= {limit.length for limit in self._limits}
        lengths -= {case.length for case in self._tried}
        sequence = len(batch.shape) in (2, 3)
        cases = {n: self._of_length(n) for n in lengths if sequence and n <= longest}
        yield from (cases.pop(n) for n in sorted(cases) if n <= 8 * self._own)
        yield from (self._of_rows(rows) for rows in _BATCH_SIZES if rows != batch.shape[0])
        if len(batch.shape) == 3:  # a convolution has its positions last
            for last in (batch.shape[2] // 2 + 1, 2 * batch.shape[2] + 1):
                yield Case(f"with {last} in the last axis", partial(batch.with_size, 2, last))
        yield from (cases[n] for n in sorted(cases))

    def _of_length(self, length: int) -> Case:
        return Case(f"on {count(length, self._unit)}", partial(self.batch.one_row, length), length=length)

    def _of_rows(self, rows: int) -> Case:
        return Case(f"on {count(rows, 'row')}", partial(self.batch.with_rows, rows), rows=rows)

    @property
    def _unit(self) -> str:
        return "token" if self.batch.is_text else "position"

    def _has_time_for(self, case: Case) -> bool:
        needed = self._rate * _size(case.batch())
        return time.monotonic() + needed - self._started < SEARCH_SECONDS

    def _try(self, case: Case) -> Result:
        announce(f"comparing {case.words}")
        started, batch = time.monotonic(), case.batch()
        result = self._tried[case] = (self.decode if case.decodes and self.decode else self.judge)(batch)
        if result.status != "skipped":
            # A small input is mostly overhead, which says nothing of a large one.
            self._rate = (time.monotonic() - started) / max(_size(batch), _size(self.batch))
            self.reached = max(self.reached, batch.shape[1] if batch.is_text else 0)
        return result

    def _found(self, case: Case) -> Result:
        facts: dict[str, int] = {}
        words = ""
        if case.length or case.rows:
            equal, case = self._narrowed(case)
            size, unit = (case.length, self._unit) if case.length else (case.rows or 0, "row")
            if equal:
                facts = {"equal_up_to": equal, "differs_from": size}
                words = f"equal up to {count(equal, unit)}, differs from {size:,}"
                passed = [limit for limit in self._limits if case.length and limit.value == equal]
                words += f", just past {listing(passed)}" if passed else ""
            if equal and size - equal > 1:
                words = f"equal on {count(equal, unit)}, differs on {size:,}"
                words += "" if self.further else " (--search narrows that down)"
        result = self._tried[case]
        findings = [
            replace(
                finding,
                check="length",
                message="; ".join(filter(None, [finding.message, words])),
                evidence={**finding.evidence, "when": case.words, **facts},
            )
            for finding in result.findings
        ]
        return Result("differs", words or case.words, findings)

    def _narrowed(self, case: Case) -> tuple[int, Case]:
        """The largest size known to agree, or 0, and the smallest case above it that differs."""
        make, own = (self._of_length, self._own) if case.length else (self._of_rows, self.batch.shape[0])
        high = case.length or case.rows or 0
        agreed = [(c.length if case.length else c.rows) or 0 for c, r in self._tried.items() if r.agrees]
        low = max(size for size in (0, own, *agreed) if size < high)
        edges = [limit.value for limit in self._limits if case.length] + [2**n for n in range(20, 0, -1)]
        # A difference mostly starts just past a length that a config names, or a power of two.
        guesses = [size for edge in edges for size in (edge, edge + 1)]
        for step in range(2 * high.bit_length()):
            size = next((n for n in guesses if low < n < high), (low + high) // 2)
            allowed = step < _DEFAULT_NARROWINGS or (self.further and self._has_time_for(make(size)))
            if size == low or not allowed:
                break
            result = self._try(middle := make(size))
            if _differs(result):
                high, case = size, middle
            elif result.agrees:
                low = size
            else:
                break
        return low, case

    def _none_found(self, unreached: list[Limit]) -> Result:
        ran = {case: result for case, result in self._tried.items() if result.status != "skipped"}
        parts = [f"compared {listing(self._summary(ran), limit=8)}"] if ran else []
        if refused := [f"{c.words} ({r.reason})" for c, r in self._tried.items() if c not in ran]:
            parts.append(f"not run {listing(refused, limit=1)}")
        if self.further and self.batch.is_text and self.decode is None:
            parts.append(
                "not run when decoding, which needs two transformers language models in this process"
            )
        if self.further:
            left = f" left no time {listing(self._left, limit=3)}" if self._left else " was enough"
            parts.append(f"the search's budget of {SEARCH_SECONDS} s{left}")
        if unreached:
            why = "too costly by default" if self.max_length is None else "past --max-length"
            parts.append(f"{listing(unreached, limit=3)} not reached, as {why}")
            parts[-1] += f": pass --max-length {unreached[-1].length}"
        reason = "; ".join(parts) or "the inputs have one row, and no config names a length"
        if undecided := next(((c, r) for c, r in ran.items() if r.status == "inconclusive"), None):
            return Result("inconclusive", f"{undecided[0].words}: {undecided[1].reason}")
        if any(limit.differs and not limit.is_end for limit in unreached):
            return Result("inconclusive", f"the configs differ in a length; {reason}")
        accepted = [
            replace(finding, check="length", evidence={**finding.evidence, "when": case.words})
            for case, result in ran.items()
            for finding in result.findings
        ]
        return Result(Result.worst(ran.values()).status if ran else "skipped", reason, accepted)

    def _summary(self, ran: dict[Case, Result]) -> Iterator[str]:
        yield from (case.words for case in ran if not (case.length or case.rows or "image" in case.words))
        if images := sum("image" in case.words for case in ran):
            yield f"on {count(images, 'image size')}"
        if rows := [case.rows for case in ran if case.rows]:
            yield f"on up to {count(max(rows), 'row')}"
        if lengths := [case.length for case in ran if case.length]:
            yield f"on {'up to ' * (len(lengths) > 1)}{count(max(lengths), self._unit)}"


def _differs(result: Result) -> bool:
    return any(not finding.accepted for finding in result.findings)


def _size(batch: Batch) -> int:
    return int(batch.arrays[batch.main].data.size)


def _image(batch: Batch, axes: tuple[int, int], size: tuple[int, int]) -> Batch:
    return batch.with_rows(1).with_size(axes[0], size[0]).with_size(axes[1], size[1])
