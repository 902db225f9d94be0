"""The parts that all findings about decoding share."""

from __future__ import annotations

from typing import Any

from stillsame.generation.reference import Reference
from stillsame.report import Finding


def named(reference: Reference, token: int) -> str:
    spelling = reference.decoder.spelling(token)
    return f"token {token}" + ("" if spelling is None else f" ({spelling!r})")


def finding(
    reference: Reference,
    kind: str,
    message: str,
    fix: str,
    evidence: dict[str, Any],
    *,
    confirmed: bool = False,
) -> Finding:
    """One about the loop, which is no module of the model."""
    source = reference.decoder.setup.source
    return Finding(
        check="generation",
        kind=kind,
        where=None,
        source=source,
        message=message,
        confirmed=confirmed,
        evidence={"when": "in decoding", **evidence},
        fix=fix,
    )
