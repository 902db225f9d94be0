"""What a server answered to fixed prompts, with its own noise: all that `diff` needs of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from stillsame.backends.servers.http import Refused
from stillsame.backends.servers.server import Completion, Server, number, optional, step_of, typed
from stillsame.checks.servers.agreement import Agreement
from stillsame.checks.servers.session import OwnNoise, embedded, one_by_one, own_noise
from stillsame.core.precision import precision_named

_NEW_TOKENS = 8


@dataclass(frozen=True)
class Transcript:
    environment: dict[str, str]
    precisions: Sequence[str]
    prompts: Sequence[str]
    long_prompt: str | None
    chats_only: bool = False
    answers: Sequence[Completion] = ()
    long_answer: Completion | None = None
    vectors: Sequence[Sequence[float]] = ()
    noise: dict[str, OwnNoise] = field(default_factory=dict)
    """Of "answers" and "vectors", for those that it gave."""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def of_dict(cls, data: Any) -> Transcript:
        """Raises `ValueError` if it is damaged."""
        try:
            found = cls(
                {name: typed(str, text) for name, text in data["environment"].items()},
                [precision_named(name).name for name in data["precisions"]],
                [typed(str, prompt) for prompt in data["prompts"]],
                optional(str, data["long_prompt"]),
                typed(bool, data["chats_only"]),
                list(map(_completion, data["answers"])),
                data["long_answer"] and _completion(data["long_answer"]),
                [list(map(number, vector)) for vector in data["vectors"]],
                {name: _noise(**noise) for name, noise in data["noise"].items()},
            )
        except (TypeError, LookupError, AttributeError) as error:
            raise ValueError(str(error)) from None
        held = {name: len(rows) for name in ("answers", "vectors") if (rows := getattr(found, name))}
        if not held or held != dict.fromkeys(found.noise, len(found.prompts)):
            raise ValueError("it does not hold one answer for each prompt")
        return found


def _completion(data: Any) -> Completion:
    steps = [step_of(token, top.items()) for token, top in data["steps"]]
    return Completion(
        typed(str, data["text"]), steps, optional(int, data["read"]), optional(int, data["written"])
    )


def _noise(repeated: Any, reread: Any, together: Any) -> OwnNoise:
    return OwnNoise(Agreement(**repeated), reread and Agreement(**reread), together and Agreement(**together))


def environment_of(server: Server) -> dict[str, str]:
    return {
        "engine": server.engine,
        "model": server.model,
        **({"version": server.version} if server.version else {}),
    }


def transcribe(
    server: Server,
    precision: str | None,
    prompts: Sequence[str],
    long_prompt: str | None,
    wants: Callable[[str], bool],
) -> Transcript:
    """Of whatever it offers: completions, embeddings, or both."""
    found = Transcript(
        environment_of(server), [precision] if precision else server.precisions, prompts, long_prompt
    )
    concurrent = wants("batch")
    if (no_vectors := _refusal(lambda: server.embed(["Hello"]))) is None:
        vectors, noise = embedded(server, prompts, concurrent=concurrent)
        found = replace(found, vectors=vectors, noise={"vectors": noise})
    if (refusal := _refusal(lambda: server.complete("Hello", 1))) is not None:
        if no_vectors is None:
            return found
        raise no_vectors if refusal.no_such_route else refusal
    answers = one_by_one(server, prompts, _NEW_TOKENS, "asking the server")
    noise = own_noise(server, prompts, answers, _NEW_TOKENS, concurrent=concurrent)
    found = replace(
        found, chats_only=server.chats_only, answers=answers, noise={**found.noise, "answers": noise}
    )
    if long_prompt is None:
        return found
    return replace(
        found, long_answer=one_by_one(server, [long_prompt], 2 * _NEW_TOKENS, "sending a long prompt")[0]
    )


def _refusal(request: Callable[[], object]) -> Refused | None:
    try:
        request()
    except Refused as refusal:
        return refusal
    return None
