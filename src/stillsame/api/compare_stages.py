"""Compares what two loaded targets do before and after their networks, around the networks' own report."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch

from stillsame.backends.registry import running
from stillsame.comparison.causes.labels import A_AND_B
from stillsame.comparison.pipeline import compare_sides
from stillsame.comparison.result import Result
from stillsame.comparison.side import Side
from stillsame.core.gap import measure
from stillsame.core.runner import Inputs
from stillsame.core.values import Array, Tree, paired_paths
from stillsame.errors import NotApplicable, StepFailed, UsageError
from stillsame.report import Report
from stillsame.stages.config import Experiments, Outcome
from stillsame.stages.effect import Network, Tensors, effect_of
from stillsame.stages.judge import judge_stages, with_config, with_stages
from stillsame.stages.live import LiveSource
from stillsame.stages.preprocessing import TAKES
from stillsame.stages.probes import IMAGES, Probes
from stillsame.stages.source import Question, Settings
from stillsame.targets.inputs.choose import ChosenInputs
from stillsame.targets.inputs.fit import argument_names, fitted
from stillsame.targets.inputs.made import TEXT_ALONE
from stillsame.targets.libraries.timm_models import is_timm_model
from stillsame.targets.stages import stages_of_all
from stillsame.targets.target import Target

_MAIN_INPUTS = {"input_ids", "pixel_values", "input_features", "input_values"}
# They have the length of the tokens, so they go when other tokens come.
_WITH_THE_TOKENS = ("attention_mask", "token_type_ids", "position_ids", "labels")


@dataclass
class StageComparison:
    """Call `before` and then `after`, with the networks compared in between."""

    a: Target
    b: Target
    inputs: Any
    """The first batch, whose first row fills in what a probe leaves open, such as the decoder's tokens."""
    checks: Collection[str] | None
    _results: dict[str, Result] = field(default_factory=dict)

    def __post_init__(self) -> None:
        a, b = stages_of_all((self.a, self.b))
        self._sources = a, b

    def before(self, probes: Probes | None = None) -> None:
        """It may give `b` the pooling of `a`, so that the networks are then judged alone."""
        network = network_of(self.a, self.inputs)
        self._results = judge_stages(*self._sources, probes, checks=self.checks, network=network)
        if "postprocessing" in self._results and (lost := self._lost_pooling()):
            self._results["postprocessing"] = lost
        findings = self._results.get("postprocessing", Result("skipped")).findings
        described = self._sources[0].describe("postprocessing") if findings else None
        if described and (names := [str(f.where).partition(".")[2] for f in findings if f.confirmed]):
            with suppress(StepFailed):  # label names are no part of a model
                settings = {name: described.settings.get(name) for name in names}
                self.b.model = self._sources[1].model_with("postprocessing", settings)

    def _lost_pooling(self) -> Result | None:
        """Of a folder with no modules.json, sentence-transformers takes the mean, and raises nothing."""
        specs = self.a.spec, self.b.spec
        if self._results["postprocessing"].status != "skipped" or any(
            spec.kind != "pretrained" or "library" in spec.arguments for spec in specs
        ):
            return None
        for source, (ours, other) in zip(self._sources, (specs, specs[::-1]), strict=True):
            if (described := source.describe("postprocessing")) and "normalize" in described.settings:
                return Result(
                    "inconclusive",
                    f"{other.label} has no modules.json, so it lacks the pooling of {ours.label}. Copy that "
                    "file and the folders it names, or add ,library=transformers to compare without pooling",
                )
        return None

    def with_a_picture(self, inputs: ChosenInputs) -> ChosenInputs:
        """Made inputs are text alone where tokens stand for pictures. The processor of `a` adds a batch."""
        described = (source.describe("preprocessing") for source in self._sources)
        if inputs.made_for is None or not all(side and not side.problem for side in described):
            return inputs
        ask = partial(self._sources[0].ask, "preprocessing")
        if not (ask([TAKES])[0] or {}).get("in_text"):
            return inputs
        (tensors,) = ask([Question.of("tensors", "picture", *IMAGES[1])])
        if not tensors or "error" in tensors:
            return inputs
        names = argument_names(self.a.model)
        batch = fitted({name: torch.tensor(x) for name, x in tensors.items() if name in names}, self.a)
        return replace(inputs, more=[*inputs.more, batch], notes=[n for n in inputs.notes if n != TEXT_ALONE])

    def after(self, networks: Report, reached: int = 0) -> Report:
        """`reached` is the longest text that both sides ran."""
        experiments = None
        if self.b.spec.kind == "pretrained":
            rebuilt = _Rebuilt((self.a, self.b), self._sources, self._showing(networks))
            experiments = Experiments(rebuilt.with_settings, rebuilt.effect_of_dtypes)
        longest = max(reached, _length(self.inputs) or 0) or None
        networks, config = with_config(
            networks, *self._sources, checks=self.checks, reached=longest, experiments=experiments
        )
        return with_stages(networks, self._results | config)

    def _showing(self, networks: Report) -> Any:
        """The batch on which the first finding was made."""
        exhibit = networks.findings[0].exhibit if networks.findings else None
        if exhibit is None or not exhibit.inputs or not isinstance(self.inputs, Mapping):
            return self.inputs
        return fitted({name: torch.tensor(data) for name, data in exhibit.inputs.items()}, self.a)


def _length(inputs: Any) -> int | None:
    ids = inputs.get("input_ids") if isinstance(inputs, Mapping) else None
    return int(ids.shape[-1]) if isinstance(ids, torch.Tensor) and ids.ndim else None


def network_of(target: Target, inputs: Any) -> Network:
    """The target's network, for the effect of what a stage gives it."""
    model = target.model
    named = inputs if isinstance(inputs, Mapping) else {}
    example = {name: x[:1] for name, x in named.items() if isinstance(x, torch.Tensor) and x.ndim}

    def run(given: Tensors) -> Tree | None:
        tensors = {name: torch.tensor(value) for name, value in given.items()}
        if is_timm_model(model):
            return _outputs(model, fitted(tuple(tensors.values()), target))
        takes = argument_names(model)
        if not _MAIN_INPUTS.intersection(tensors) <= set(takes):
            return None
        replaced = "input_ids" in tensors or "input_ids" not in example
        whole = {name: x for name, x in example.items() if not (replaced and name in _WITH_THE_TOKENS)}
        whole |= {name: x for name, x in tensors.items() if name in takes}
        if "input_ids" in tensors and "attention_mask" in takes:
            whole.setdefault("attention_mask", torch.ones_like(tensors["input_ids"]))
        return _outputs(model, fitted(whole, target))

    def prompt() -> Tensors | None:
        main = {name: x for name, x in example.items() if name in (*_MAIN_INPUTS, "attention_mask")}
        arrays = {name: (x.float() if x.is_floating_point() else x).cpu().numpy() for name, x in main.items()}
        return arrays if target.spec.kind == "pretrained" else None

    generates = getattr(model, "generation_config", None) is not None or getattr(model, "generates", False)
    return Network(run, generates, prompt)


def _outputs(model: Any, inputs: Any) -> Tree | None:
    try:
        with running(model, "the model") as runner:
            run = runner.run(Inputs.of(inputs))
    except (NotApplicable, StepFailed, UsageError):
        return None
    return None if run.failure else run.outputs


@dataclass
class _Rebuilt:
    """Experiments on one side, built again with other settings."""

    targets: tuple[Target, Target]
    sources: tuple[LiveSource, LiveSource]
    batch: Any

    @cached_property
    def _own(self) -> list[Tree | None]:
        return [_outputs(target.model, self.batch) for target in self.targets]

    def _build(self, side: int, settings: Settings) -> Any:
        if self.targets[side].spec.kind != "pretrained":
            raise StepFailed("the model was not built from its config alone")
        return self.sources[side].model_with("config", settings)

    def with_settings(self, side: int, settings: Settings) -> Outcome:
        own, other = self._own[side], self._own[1 - side]
        before = math.inf if own is None or other is None else _gap(other, own)
        if other is None or not before:
            raise StepFailed("the difference does not show on the batch at hand")
        model = self._build(side, settings)
        if (new := _outputs(model, self.batch)) is None:
            raise StepFailed("the model does not run with these settings")
        left = _gap(other, new)
        # A full comparison is for a gap that may now be rounding alone.
        agrees = not left or (left < before / 2 and self._agree(self.targets[1 - side].model, model))
        return Outcome(own is None or _gap(own, new) > 0, agrees)

    def _agree(self, other: Any, rebuilt: Any) -> bool:
        with running(other, "a") as a, running(rebuilt, "b") as b:
            inputs = Inputs.of(self.batch)
            return compare_sides(Side(a, inputs), Side(b, inputs), A_AND_B, None).agrees

    def effect_of_dtypes(self, *dtypes: str) -> dict[str, Any]:
        answers, b = [], self.targets[1]
        for dtype in dtypes:
            model = b.model if dtype == "float32" else self._build(1, {"dtype": dtype})
            answers.append(network_of(Target(b.spec, model), self.batch).answer({}))
        return effect_of([(answers[0], answers[1])])


def _gap(a: Tree, b: Tree) -> float:
    pairs = ((a[path], b[other]) for path, other in paired_paths(a, b))
    gaps = [measure(x, y).relative for x, y in pairs if isinstance(x, Array) and isinstance(y, Array)]
    return max(gaps, default=math.inf)
