"""Loops that feed the model another text than the one that they return."""

from __future__ import annotations

from stillsame.core.capabilities.decoding import Tokens
from stillsame.errors import StepFailed
from stillsame.generation.reference import Reference, gap
from stillsame.generation.stepwise import Comparison
from stillsame.generation.words import named


def other_text(reference: Reference, off: Comparison) -> tuple[str, str, str, dict[str, int]] | None:
    """Kind, message, fix and evidence, if a full pass over what was fed gives the loop's logits."""
    assert off.step is not None
    passes, prompt = off.watched.passes, reference.prompt
    if any(found.ids is None or len(found.ids) != 1 for found in passes):
        return None
    pieces = [found.ids[0] for found in passes if found.ids]
    wanted = off.text[: len(prompt) + off.step]

    def explains(fed: Tokens, index: int) -> bool:
        try:
            return gap(passes[index].logits[0, -1], reference.after([fed])[0]) <= reference.rounding.most
        except StepFailed:
            return False

    piece = pieces[off.in_pass]
    if len(piece) < len(wanted) and wanted[-len(piece) :] == piece and explains(piece, off.in_pass):
        message = (
            f"at step {off.step + 1}, the model reads only the last {len(piece)} of {len(wanted)} tokens"
        )
        return "context-lost", message, "Pass the cache on from step to step, or feed the whole text.", {}
    fed: Tokens = ()
    for piece in pieces:
        fed = piece if len(piece) > len(fed) and piece[: len(fed)] == fed else fed + piece
    text = off.watched.text
    index = next((i for i, (a, b) in enumerate(zip(fed, text, strict=False)) if a != b), None)
    if index is None or not explains(fed, len(passes) - 1):
        return None
    return _difference(reference, fed, text, index)


def _difference(
    reference: Reference, fed: Tokens, text: Tokens, index: int
) -> tuple[str, str, str, dict[str, int]]:
    def agree(a: Tokens, b: Tokens) -> bool:
        return bool(a and b) and a[: len(b)] == b[: len(a)]

    start = len(reference.prompt)
    place = f"at step {index - start + 1}" if index >= start else f"at position {index + 1} of the prompt"
    extra, missing = named(reference, fed[index]), named(reference, text[index])
    if index < start and (
        lead := next((n for n in range(1, len(fed)) if fed[n : n + start] == text[:start]), 0)
    ):
        message = f"the model reads {lead} more before the prompt, starting with {named(reference, fed[0])}"
        return "left-padding", message, "Mask the padding, and count positions from the first real token.", {}
    if agree(fed[index + 1 :], text[index:]):
        evidence = {"token": fed[index]}
        if fed[index] == fed[index - 1] and index:
            message = (
                f"the model reads {extra} twice, but the text holds it once: the second is left out {place}"
            )
            return (
                "repeated-token",
                message,
                "Feed each token once, and add each new one to the result.",
                evidence,
            )
        which = "the first new token" if index == start else "a token"
        message = f"{which} is fed to the model but left out of the text: {extra}, {place}"
        return "dropped-token", message, "Add each token that is chosen to the result.", evidence
    evidence = {"token": text[index]}
    if agree(text[index + 1 :], fed[index:]):
        if text[index] == text[index - 1] and index:
            message = f"{missing} is returned twice {place}, though the model reads it once"
            return "repeated-token", message, "Add each token to the result once.", evidence
        message = f"the model never reads {missing}, which the text holds {place}"
        return "dropped-token", message, "Feed every token of the text to the model.", evidence
    message = f"{place}, the model reads {extra} where the text holds {missing}"
    return "other-context", message, "Feed the model the very tokens that are returned.", evidence
