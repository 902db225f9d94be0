"""The model of all the ranks, as one runner on rank 0."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from stillsame.backends.distributed import requests
from stillsame.backends.distributed.joining import Fingerprints, Joiner
from stillsame.backends.distributed.protocol import RankRunner, Role
from stillsame.backends.distributed.requests import MODEL, REFERENCE, AttributeOf, Own, Unread
from stillsame.backends.distributed.team import Team, named
from stillsame.core.capabilities import (
    BindsInputs,
    HasStructure,
    Inspectable,
    Loaded,
    Saveable,
    Stateful,
    state_of,
)
from stillsame.core.padding import Padding
from stillsame.core.run import Run
from stillsame.core.runner import NATIVE, Inputs, Plan, Runner, RunnerInfo
from stillsame.core.state import Attribute, AttributePair, ModelState
from stillsame.core.structure import ModelStructure
from stillsame.core.values import Tree, same_tree

_keys = itertools.count()


@dataclass
class Guide:
    """The single-process model, which shows what shape each value has when it is whole."""

    runner: Runner
    _runs: dict[tuple[object, ...], Run] = field(default_factory=dict)
    _inputs: Inputs | None = None

    def run(self, inputs: Inputs, plan: Plan) -> Run:
        if inputs is not self._inputs:
            self._inputs, self._runs = inputs, {}
        if (key := (plan.precision, plan.round_to, plan.layers)) not in self._runs:
            self._runs[key] = self.runner.run(
                inputs, self.runner.info.visible(Plan(plan.precision, plan.layers, round_to=plan.round_to))
            )
        run = self._runs[key]
        return self.run(inputs, Plan(layers=plan.layers)) if run.failure and key[0] != "native" else run

    @cached_property
    def attributes(self) -> dict[str, Attribute]:
        return state_of(self.runner).attributes


@dataclass(frozen=True, eq=False)
class DistributedRunner(Inspectable, Stateful, HasStructure, BindsInputs, Saveable):
    """It has the steps that make sense on many ranks, and leaves out those that move or copy a model."""

    team: Team
    roles: list[Role]
    joiner: Joiner
    guide: Guide | None = None
    key: object = MODEL

    @property
    def info(self) -> RunnerInfo:
        return replace(self.own.info, name="a sharded model", operators=False, editable=False)

    @property
    def own(self) -> RankRunner:
        share: RankRunner = self.team.held[self.key]
        return share

    @property
    def modes(self) -> dict[str, bool]:
        return self.own.modes

    def structure(self, optimizer: object = None) -> ModelStructure:
        return self.own.structure(optimizer)

    def edited_inputs(self, inputs: Inputs, values: Tree) -> Inputs:
        return self.own.edited_inputs(inputs, values)

    def call_mistake(self, inputs: Inputs, error: str, *, rank: bool) -> str | None:
        # Trying other shapes runs the model, which is safe only if it fails alike on all ranks.
        alike = rank and all(run.failure for run in self.runs(inputs, NATIVE))
        return self.team.each(requests.call_mistake, self.key, inputs, error, alike)[0]

    def each(self, request: Callable[..., Any], arguments: list[tuple[object, ...]]) -> list[Any]:
        return self.team.each_with(request, [(self.key, *own) for own in arguments])

    def run(self, inputs: Inputs, plan: Plan = NATIVE) -> Run:
        self.info.require(plan)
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
        edits = replace(plan.edits, attributes=tuple(map(_sendable, plan.edits.attributes)))
        prints = self._fingerprints(plan.round_to) if plan.precision == "float64" else Fingerprints({})
        plan = replace(plan, perturbation=prints.for_pieces(plan.perturbation))
        plans = [replace(plan, edits=self.joiner.for_rank(edits, rank)) for rank in self.team.ranks]
        return list(map(prints.as_whole, self.each(requests.run, [(inputs, own) for own in plans])))

    def _fingerprints(self, round_to: str | None) -> Fingerprints:
        if (key := (self.key, "fingerprints", round_to)) not in self.team.held:
            self.team.held[key] = Fingerprints.of(
                self.team.each(requests.ask, self.key, "weight_sums", round_to)
            )
        known: Fingerprints = self.team.held[key]
        return known

    def model_state(self) -> ModelState:
        return self._model_state

    @cached_property
    def _model_state(self) -> ModelState:
        own = self.own.model_state()
        attributes = {
            path: replace(attribute, read=partial(self._read, path), handle=AttributeOf(self.key, path))
            for path, attribute in own.attributes.items()
        }
        return replace(own, attributes=attributes)

    def held_at(self, path: str, round_to: str | None = None) -> list[Tree]:
        return self.team.each(requests.read, self.key, path, round_to)

    def _read(self, path: str, round_to: str | None) -> Tree:
        trees = self.held_at(path, round_to)
        attribute = self.guide.attributes.get(path) if self.guide else None
        guide = attribute.read(round_to) if attribute else {}
        copies = self.guide is None and all(same_tree(trees[0], tree) for tree in trees)
        joiner = replace(self.joiner, teams=()) if copies else self.joiner
        return {
            name: joiner.leaf(
                {r: t[name] for r, t in enumerate(trees) if name in t}, guide.get(name), Padding({})
            )
            for name in dict.fromkeys(name for tree in trees for name in tree)
        }

    def _after(self, step: str, *arguments: object) -> tuple[Runner, list[Any]]:
        key = next(_keys)
        answers = self.team.each(requests.derive, key, self.key, step, *arguments)
        return replace(self, key=key), answers

    def with_seed(self, seed: int) -> Runner:
        return self._after("with_seed", seed)[0]

    def in_eval_mode(self) -> Runner:
        return self._after("in_eval_mode")[0]

    def frozen(self) -> Runner:
        return self._after("frozen")[0]

    def after_calls(self, inputs: Inputs, calls: int) -> Runner:
        return self._after("after_calls", inputs, calls)[0]

    def fresh(self, build: object) -> tuple[Runner, bool]:
        runner, new = self._after("fresh", None if build is None else Own("fresh"))
        return runner, all(new)

    def save(self, how: object, path: Path) -> Runner:
        self.team.each(requests.require_folder, path.parent)
        self._after("save", how if isinstance(how, str) else Own("save"), path)
        return self

    def load(self, file_format: str, path: Path, modes: dict[str, bool]) -> Loaded:
        runner, answers = self._after("load", file_format, path, modes)
        return Loaded(runner, answers[0].missing, answers[0].unexpected)

    def reopen(self, how: object, path: Path) -> tuple[Runner, bool]:
        runner, new = self._after("reopen", Own("load"), path)
        return runner, all(new)


def _sendable(pair: AttributePair) -> AttributePair:
    """The reference's tensors are sent, since only rank 0's are judged. Other values may not pickle."""
    a, b = (attribute and replace(attribute, read=Unread()) for attribute in (pair.a, pair.b))
    if a is not None and not isinstance(a.handle, AttributeOf) and not a.holds_tensors:
        a = replace(a, handle=AttributeOf(REFERENCE, a.path))
    return AttributePair(a, b)
