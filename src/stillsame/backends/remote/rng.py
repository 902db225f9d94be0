"""The worker's sampler, for the `seeding` and `cost` checks."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from stillsame.backends.remote import messages
from stillsame.backends.remote.link import Session
from stillsame.core.capabilities.rng import Compilation, Dropout, Event, Sample, Site, Step, Take


@dataclass
class RemoteRngWatcher:
    session: Session
    outermost: Site = Site("the model", "", 0)  # noqa: RUF009 (frozen)
    """Where compiling is charged to: the worker counts it, and does not see whose it is."""

    def sample(self, take: Take) -> Sample:
        answer = self.session.ask("sample", {**asdict(take), "steered": list(take.steered)})
        steps = [Step(Site(**site), None, given, result) for site, given, result in answer.get("steps", ())]
        self.outermost = steps[-1].site if steps else self.outermost
        return Sample(
            messages.Trees()(answer["result"]),
            [Event(**_with_site(event)) for event in answer.get("events", ())],
            [Dropout(**_with_site(dropout)) for dropout in answer.get("dropouts", ())],
            steps if take.steps else [],
            answer.get("compiled", False),
        )

    def mark(self) -> None:
        self.session.ask("mark")

    def compilations(self, calls: int) -> list[list[Compilation]]:
        return [[Compilation(self.outermost, None)] * n for n in self.session.ask("compilations", calls)]


def _with_site(facts: dict[str, Any]) -> dict[str, Any]:
    return {**facts, "site": Site(**facts["site"])}
