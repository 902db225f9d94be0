"""Judges a server's embeddings against those of its source model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from stillsame.backends.servers.server import Server
from stillsame.checks.servers.agreement import arithmetic_unit, of_vectors
from stillsame.checks.servers.by_twin import Served, judge_observation
from stillsame.checks.servers.own_checks import judge_batch, judge_repeat
from stillsame.checks.servers.session import embedded
from stillsame.comparison.result import Result
from stillsame.comparison.twin.observation import Observation, Rows, Shown
from stillsame.core.capabilities import needs
from stillsame.core.capabilities.emulation import Emulates, Emulation
from stillsame.core.runner import Inputs, Runner
from stillsame.core.values import Array, Tree
from stillsame.errors import StepFailed
from stillsame.report import Finding

_OTHER_LENGTH = 0.25


def judge_embeddings(
    server: Server,
    runner: Runner,
    texts: Sequence[str],
    inputs: Inputs,
    served: Served,
    wants: Callable[[str], bool],
) -> dict[str, Result]:
    """`inputs` are the texts as the reference takes them."""
    vectors, noise = embedded(server, texts, concurrent=wants("batch"))
    run = needs(runner, Emulates).emulated(inputs, Emulation()).run
    if run.failure:
        raise StepFailed(run.failure.error)
    ours, theirs = _vectors(run.outputs), np.array(vectors, np.float32)
    if ours.shape != theirs.shape:
        message = f"the embeddings of {served.name} have {theirs.shape[1]:,} values, not {ours.shape[1]:,}"
        fix = "Serve this model, with any layer that follows its pooling."
        return {"outputs": _differs("outputs", "output-structure", None, message, fix)}
    shown = Shown(
        "embeddings", _directions(theirs), np.arange(len(texts)), lambda tree: _directions(_vectors(tree))
    )
    found = of_vectors(_directions(ours).tolist(), shown.values.tolist())
    outputs, judgement = judge_observation(runner, Observation(inputs, [shown]), served, found.evidence)
    advice = "See that it pools as the model does (--pooling in llama-server). "
    findings = [replace(f, fix=advice + f.fix) if f.kind == "unexplained" else f for f in outputs.findings]
    unit = arithmetic_unit(served.precisions or [judgement.precision])
    return {
        "outputs": replace(outputs, findings=findings),
        "repeat": judge_repeat(noise, unit, served.name),
        "batch": judge_batch(noise, unit, served.name, judgement.noise),
        "postprocessing": _lengths(ours, theirs, served, judgement.allowed),
    }


def _lengths(ours: Rows, theirs: Rows, served: Served, allowed: float) -> Result:
    a, b = (np.linalg.norm(side, axis=1) for side in (ours, theirs))
    if np.linalg.norm(a - b) <= min(allowed, _OTHER_LENGTH) * np.linalg.norm(a):
        return Result("rounding", "in the embeddings' lengths")
    lengths = f"{a.mean():.3g} in {served.names['ours']} and {b.mean():.3g} in {served.name}"
    message = f"embeddings have a mean length of {lengths}"
    fix = "Normalise on both sides or on neither. Cosine similarity is not affected, but a dot product is."
    return _differs("postprocessing", "postprocessing", "postprocessing.normalize", message, fix)


def _differs(check: str, kind: str, where: str | None, message: str, fix: str) -> Result:
    return Result(
        "differs", findings=[Finding(check=check, kind=kind, where=where, message=message, fix=fix)]
    )


def _vectors(outputs: Tree) -> Rows:
    leaf = outputs["sentence_embedding"]
    assert isinstance(leaf, Array)
    return np.asarray(leaf.data, np.float32)


def _directions(vectors: Rows) -> Rows:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-30), np.float32)
