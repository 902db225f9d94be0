"""`weights=FILE`: loads a checkpoint, and reports the keys that do not fit."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from stillsame.backends.checkpoints.files import is_safetensors, not_a_checkpoint, unpickled
from stillsame.errors import UsageError, one_line
from stillsame.report import Finding
from stillsame.targets.target import Target, Trust
from stillsame.wording import count, listing


def load_weights(target: Target, path: str, trust: Trust) -> None:
    model = target.model
    if not isinstance(model, torch.nn.Module):
        raise UsageError(f"weights= needs a torch.nn.Module, but {target.spec.label} gave a plain callable.")
    expected = model.state_dict(keep_vars=True)
    entry, saved = _state_in(_read(Path(path), trust), expected, path)
    if entry:
        target.notes.append(f"The weights were taken from the {entry!r} entry of {path}.")

    misshapen = {
        key: f"{key} is {list(saved[key].shape)} in {path} but {list(expected[key].shape)} in the model"
        for key in expected
        if key in saved and _shapes_differ(saved[key], expected[key])
    }
    for key in misshapen:
        del saved[key]  # in place, because a copy would lose the version metadata that layers read
    try:
        result = model.load_state_dict(saved, strict=False)
    except Exception as error:
        raise UsageError(f"{path} could not be loaded into {target.spec.label}: {one_line(error)}") from error

    # A file may hold tied weights once, under any of their names.
    loaded = {_identity(expected[key]) for key in expected if key in saved}
    missing = [
        key
        for key in result.missing_keys
        if key not in misshapen and (key not in expected or _identity(expected[key]) not in loaded)
    ]
    target.loaded.clear()  # it spoke of the weights that these replace
    target.findings.extend(key_findings(path, missing, result.unexpected_keys, misshapen))


def _read(path: Path, trust: Trust) -> Any:
    if not is_safetensors(path):
        return unpickled(path, trust_pickle=trust.pickle)
    try:
        return safetensors.torch.load_file(path)
    except Exception as error:
        raise not_a_checkpoint(path, error) from None


def _state_in(content: Any, expected: Mapping[str, Any], path: str) -> tuple[str | None, dict[str, Any]]:
    """The state dict in a file, and its entry's name where a training checkpoint nests it."""
    if isinstance(content, torch.nn.Module):
        return None, content.state_dict()
    if isinstance(content, dict):
        nested = {name: value for name, value in content.items() if _holds_tensors(value)}
        if _holds_tensors(content) and (not nested or expected.keys() & content.keys()):
            return None, content
        if nested:
            entry = max(nested, key=lambda name: len(expected.keys() & nested[name].keys()))
            return str(entry), nested[entry]
    raise UsageError(f"{path} holds no state_dict. Write it with torch.save(model.state_dict(), path).")


def _holds_tensors(value: Any) -> bool:
    return (
        isinstance(value, dict)
        and all(isinstance(key, str) for key in value)
        and any(isinstance(item, torch.Tensor) for item in value.values())
    )


def _shapes_differ(saved: Any, expected: Any) -> bool:
    return isinstance(saved, torch.Tensor) and _is_built(expected) and saved.shape != expected.shape


def _is_built(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value)


def _identity(value: Any) -> object:
    if _is_built(value) and value.layout == torch.strided and value.data_ptr():
        return value.data_ptr(), value.shape, value.stride()
    return id(value)


def key_findings(
    path: str, missing: list[str], unexpected: list[str], misshapen: dict[str, str]
) -> Iterator[Finding]:
    def finding(kind: str, keys: list[str], message: str, fix: str) -> Finding:
        evidence = {"when": f"when loading {path}", **({"also_at": keys[1:]} if keys[1:] else {})}
        return Finding(
            check="state-dict", kind=kind, where=keys[0], message=message, evidence=evidence, fix=fix
        )

    renaming = _renaming(missing, unexpected)
    if misshapen:
        yield finding(
            "weight-shape",
            list(misshapen),
            f"{listing(misshapen.values(), limit=1)}; the model keeps its own values there",
            "Build the model with the sizes that it had when the checkpoint was saved.",
        )
    if missing:
        yield finding(
            "missing-keys",
            missing,
            f"{path} lacks {count(len(missing), 'key')} of the model, which keeps its own values there",
            renaming or "Save the whole state_dict, or build the model as it was when it was saved.",
        )
    if unexpected:
        yield finding(
            "unexpected-keys",
            unexpected,
            f"{path} holds {count(len(unexpected), 'key')} that the model has no place for",
            renaming or "Build the model as it was when it was saved, or drop these keys from the file.",
        )


def _renaming(missing: list[str], unexpected: list[str]) -> str | None:
    """The fix where a wrapper, such as DataParallel or torch.compile, put a prefix on one side's keys."""
    for longer, shorter, advice in (
        (unexpected, missing, "Remove the prefix {!r} from the file's keys."),
        (missing, unexpected, "Add the prefix {!r} to the file's keys."),
    ):
        for key in longer if shorter else ():
            prefix = key.removesuffix(shorter[0])
            if prefix != key and {prefix + name for name in shorter} <= set(longer):
                return advice.format(prefix)
    return None
