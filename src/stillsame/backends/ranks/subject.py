"""The model of all the ranks, as one subject on rank 0."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

from stillsame.backends.protocol import NATIVE, Inputs, Loaded, Plan, Subject
from stillsame.backends.ranks import requests
from stillsame.backends.ranks.fingerprints import Fingerprints
from stillsame.backends.ranks.joining import Joiner
from stillsame.backends.ranks.protocol import Role, Share
from stillsame.backends.ranks.requests import MODEL, REFERENCE, Own, SlotOf, Unread
from stillsame.backends.ranks.team import Team, named
from stillsame.trace.inventory import Inventory
from stillsame.trace.padding import Padding
from stillsame.trace.run import Run
from stillsame.trace.state import Census, Slot, SlotPair
from stillsame.trace.values import Tree, same_tree

_keys = itertools.count()


@dataclass
class Guide:
    """The single-process model, which shows what shape each value has when it is whole."""

    subject: Subject
    _runs: dict[tuple[object, ...], Run] = field(default_factory=dict)
    _inputs: Inputs | None = None

    def run(self, inputs: Inputs, plan: Plan) -> Run:
        if inputs is not self._inputs:
            self._inputs, self._runs = inputs, {}
        if (key := (plan.precision, plan.round_to, plan.layers)) not in self._runs:
            self._runs[key] = self.subject.run(
                inputs, Plan(plan.precision, plan.layers, round_to=plan.round_to)
            )
        run = self._runs[key]
        return self.run(inputs, Plan(layers=plan.layers)) if run.failure and key[0] != "native" else run

    @cached_property
    def slots(self) -> dict[str, Slot]:
        return self.subject.census().slots


@dataclass(frozen=True, eq=False)
class Spread:
    """It has the steps that make sense on many ranks, and leaves out those that move or copy a model."""

    team: Team
    roles: list[Role]
    joiner: Joiner
    guide: Guide | None = None
    key: object = MODEL
    exported = False

    @property
    def as_subject(self) -> Subject:
        return cast(Subject, self)

    @property
    def own(self) -> Share:
        share: Share = self.team.held[self.key]
        return share

    @property
    def dtype(self) -> str | None:
        return self.own.dtype

    @property
    def modes(self) -> dict[str, bool]:
        return self.own.modes

    @property
    def training(self) -> bool:
        return self.own.training

    @property
    def is_module(self) -> bool:
        return self.own.is_module

    def inventory(self, optimizer: object = None) -> Inventory:
        return self.own.inventory(optimizer)

    def edited_inputs(self, inputs: Inputs, values: Tree) -> Inputs:
        return self.own.edited_inputs(inputs, values)

    def call_mistake(self, inputs: Inputs, error: str, *, rank: bool) -> str | None:
        # Trying other shapes runs the model, which is safe only if it fails alike on all ranks.
        alike = rank and all(run.failure for run in self.runs(inputs, NATIVE))
        return self.team.each(requests.call_mistake, self.key, inputs, error, alike)[0]

    def each(self, request: Callable[..., Any], arguments: list[tuple[object, ...]]) -> list[Any]:
        return self.team.each_with(request, [(self.key, *own) for own in arguments])

    def run(self, inputs: Inputs, plan: Plan = NATIVE) -> Run:
        runs = self.runs(inputs, plan)
        failures = {rank: run.failure for rank, run in enumerate(runs) if run.failure}
        if not failures:
            return self.joiner.run(runs, self.guide.run(inputs, plan) if self.guide else None)
        self.team.require_in_step({rank: failure.error for rank, failure in failures.items()})
        first, failure = next(iter(failures.items()))
        if len(ranks := [rank for rank in failures if failures[rank].error == failure.error]) < len(runs):
            failure = replace(failure, error=f"{failure.error} (on {named(ranks)})")
        return Run(runs[first].root, failure)

    def runs(self, inputs: Inputs, plan: Plan) -> list[Run]:
        """Each rank's own."""
        edits = replace(plan.edits, slots=tuple(map(_sendable, plan.edits.slots)))
        prints = self._fingerprints(plan.round_to) if plan.precision == "float64" else Fingerprints({})
        plan = replace(plan, nudge=prints.for_pieces(plan.nudge))
        plans = [replace(plan, edits=self.joiner.for_rank(edits, rank)) for rank in self.team.ranks]
        return list(map(prints.as_whole, self.each(requests.run, [(inputs, own) for own in plans])))

    def _fingerprints(self, round_to: str | None) -> Fingerprints:
        if (key := (self.key, "fingerprints", round_to)) not in self.team.held:
            self.team.held[key] = Fingerprints.of(
                self.team.each(requests.ask, self.key, "weight_sums", round_to)
            )
        known: Fingerprints = self.team.held[key]
        return known

    def census(self) -> Census:
        return self._census

    @cached_property
    def _census(self) -> Census:
        own = self.own.census()
        slots = {
            path: replace(slot, read=partial(self._read, path), handle=SlotOf(self.key, path))
            for path, slot in own.slots.items()
        }
        return replace(own, slots=slots)

    def held_at(self, path: str, round_to: str | None = None) -> list[Tree]:
        return self.team.each(requests.read, self.key, path, round_to)

    def _read(self, path: str, round_to: str | None) -> Tree:
        trees = self.held_at(path, round_to)
        slot = self.guide.slots.get(path) if self.guide else None
        guide = slot.read(round_to) if slot else {}
        copies = self.guide is None and all(same_tree(trees[0], tree) for tree in trees)
        joiner = replace(self.joiner, teams=()) if copies else self.joiner
        return {
            name: joiner.leaf(
                {r: t[name] for r, t in enumerate(trees) if name in t}, guide.get(name), Padding({})
            )
            for name in dict.fromkeys(name for tree in trees for name in tree)
        }

    def _after(self, step: str, *arguments: object) -> tuple[Subject, list[Any]]:
        key = next(_keys)
        answers = self.team.each(requests.derive, key, self.key, step, *arguments)
        return replace(self, key=key).as_subject, answers

    def with_seed(self, seed: int) -> Subject:
        return self._after("with_seed", seed)[0]

    def in_eval_mode(self) -> Subject:
        return self._after("in_eval_mode")[0]

    def after_calls(self, inputs: Inputs, calls: int) -> Subject:
        return self._after("after_calls", inputs, calls)[0]

    def fresh(self, build: object) -> tuple[Subject, bool]:
        subject, new = self._after("fresh", Own("fresh"))
        return subject, all(new)

    def save(self, how: object, path: Path) -> Subject:
        self.team.each(requests.require_folder, path.parent)
        self._after("save", how if isinstance(how, str) else Own("save"), path)
        return self.as_subject

    def load(self, file_format: str, path: Path, modes: dict[str, bool]) -> Loaded:
        subject, answers = self._after("load", file_format, path, modes)
        return Loaded(subject, answers[0].missing, answers[0].unexpected)

    def reopen(self, how: object, path: Path) -> tuple[Subject, bool]:
        subject, new = self._after("reopen", Own("load"), path)
        return subject, all(new)


def _sendable(pair: SlotPair) -> SlotPair:
    """The reference's tensors are sent, since only rank 0's are judged. Other values may not pickle."""
    a, b = (slot and replace(slot, read=Unread()) for slot in (pair.a, pair.b))
    if a is not None and not isinstance(a.handle, SlotOf) and not a.holds_tensors:
        a = replace(a, handle=SlotOf(REFERENCE, a.path))
    return SlotPair(a, b)
