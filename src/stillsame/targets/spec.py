"""The syntax of a target: `LOCATION[,name=value...]`."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any, Literal

from stillsame.backends import checkpoints, gguf
from stillsame.backends.registry import backend_for, has_model_suffix, require_arguments
from stillsame.backends.servers import address
from stillsame.core.limits import DEEPEST, LONGEST_TARGET, is_too_deep
from stillsame.core.precision import precision_named
from stillsame.errors import UsageError
from stillsame.targets.lfs import model_files, refuse_pointers

Kind = Literal["file", "module", "pretrained", "exported", "weights", "gguf", "server", "object"]

_FORMS = (
    "Write model.py:build, package.module:build, hf:OWNER/NAME, a folder saved by transformers, "
    "an exported file such as model.onnx, or a checkpoint such as model.safetensors."
)
_MODEL_FILES = (
    "config.json",
    "*/config.json",
    "adapter_config.json",
    "*/adapter_config.json",
    "modules.json",
)
_ARGUMENT_NAME = re.compile(r"\s*([^\W\d][\w.]*)\s*=\s*")


@dataclass(frozen=True)
class TargetSpec:
    """A parsed target. But for an `object`, it is JSON data, from which another process can build it."""

    kind: Kind
    location: str
    function: str | None = None
    arguments: dict[str, Any] = field(default_factory=dict)
    weights: str | None = None
    model: Any = field(default=None, repr=False, compare=False)
    """For an `object` or a state dict: what the library was given in place of a target."""
    precision: str | None = field(default=None, compare=False)
    """What the user says that it works in."""

    @property
    def label(self) -> str:
        """How messages name this target."""
        return f"{self.location}:{self.function}" if self.function else self.location


def spec_of(model: object, name: str) -> TargetSpec:
    """For an argument of the library, which may be a model or a target."""
    if isinstance(model, PurePath) and not _exists(str(model)):
        return TargetSpec("exported", str(model))  # opening it says what is wrong
    if isinstance(model, str | PurePath):
        return parse_target(str(model))
    is_state_dict = isinstance(model, Mapping) and not callable(model)
    return TargetSpec("weights" if is_state_dict else "object", name, model=model)


def parse_target(text: str) -> TargetSpec:
    if len(text) > LONGEST_TARGET:
        raise UsageError(
            f"The target has {len(text):,} characters, over the limit of {LONGEST_TARGET:,}. "
            "Put its arguments into a function that builds the model."
        )
    if address.is_address(text):
        return _server(text)
    if "\0" in text:
        raise UsageError(
            f"The target {text!r} holds a NUL character, which no path or name can. Take it out."
        )
    head = next((part for part in _comma_prefixes(text) if _names_a_path(part)), text.partition(",")[0])
    kind, location, function = _locate(head)
    arguments = _parse_arguments(text[len(head) + 1 :])
    precision = precision_named(arguments.pop("precision")).name if "precision" in arguments else None
    if kind == "exported" and arguments:
        require_arguments(Path(location), arguments)
    if kind == "gguf" and arguments:
        raise UsageError(f"{location} is a GGUF file, which takes no arguments. Leave them out.")
    weights = arguments.pop("weights", None)
    if weights is not None:
        weights = _expanded(weights)
        if not _is_file(weights):
            raise UsageError(f"weights={weights} is not a file. Give the path of a checkpoint.")
        refuse_pointers(Path(weights))
    if kind == "pretrained" and _exists(folder := str(Path(location, str(arguments.get("subfolder", ""))))):
        refuse_pointers(*model_files(Path(folder), arguments.get("variant")))
    return TargetSpec(kind, location, function, arguments, weights, precision=precision)


def _server(text: str) -> TargetSpec:
    head, *written = text.split(",")
    location = address.checked_address(head)
    # No value is read as JSON, so that a model may be named 1.10. No message repeats one: it may be a key.
    arguments = {name.strip(): value.strip() for name, _, value in (part.partition("=") for part in written)}
    if len(arguments) < len(written) or not all(arguments.values()):
        raise UsageError(f"After {location}, write each argument once, as in ,model=NAME.")
    address.require_arguments(arguments)
    precision = precision_named(arguments.pop("precision")).name if "precision" in arguments else None
    return TargetSpec("server", location, arguments=arguments, precision=precision)


def _locate(head: str) -> tuple[Kind, str, str | None]:
    if head.startswith("hf:"):
        name = _expanded(head.removeprefix("hf:"))
        if not name:
            raise UsageError("hf: needs a model's name, as in hf:distilbert/distilgpt2.")
        if _exists(name):
            return "pretrained", _saved_folder(name), None
        return "pretrained", name, None
    head = _expanded(head)
    if Path(head).suffix.lower() != ".py" and _is_file(head):
        if gguf.is_gguf(Path(head)):
            return "gguf", head, None
        if checkpoints.is_checkpoint(Path(head)):
            return "weights", head, None
        backend_for(Path(head))  # refuses an unknown file before any model is loaded
        return "exported", head, None
    if _exists(head):
        return "pretrained", _saved_folder(head), None

    location, colon, function = head.rpartition(":")
    if not colon and (has_model_suffix(head) or head.lower().endswith((*checkpoints.SUFFIXES, gguf.SUFFIX))):
        raise UsageError(f"There is no file {head}. Check the path, which starts at {Path.cwd()}.")
    if not colon or not _is_dotted_name(function):
        hint = (
            f"For a model on the hub, write hf:{head}." if re.fullmatch(r"[\w-]+/[\w.-]+", head) else _FORMS
        )
        raise UsageError(f"{head!r} is not a file or folder, and names no function. {hint}")
    if location.lower().endswith(".py"):
        if not _is_file(location):
            raise UsageError(f"There is no file {location}. Check the path, which starts at {Path.cwd()}.")
        return "file", location, function
    if not _is_dotted_name(location):
        raise UsageError(f"{location!r} is neither a .py file nor a module's name. {_FORMS}")
    return "module", location, function


def _saved_folder(name: str) -> str:
    """An existing path that names no function has to be the folder of a saved model."""
    path = Path(name)
    suffix = path.suffix.lower()
    if path.is_dir():
        if any(any(path.glob(file)) for file in _MODEL_FILES):
            return name
        problem = f"The folder {name} has no config.json. Give one written by save_pretrained()."
        files = sorted(path.glob("*.index.json")) or sorted(path.glob("*.safetensors"))
        if len(files) == 1:
            problem += f" To compare only its weights, give {files[0]}."
        raise UsageError(problem)
    if suffix == ".py":
        raise UsageError(f"Name the function in {name} that builds the model, as in {name}:build.")
    raise UsageError(f"{name} is not a target. {_FORMS}")


def _parse_arguments(text: str) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    while text.strip():
        match = _ARGUMENT_NAME.match(text)
        if match is None:
            raise UsageError(
                f"{text.partition(',')[0]!r} is not an argument. After a comma, write name=value; "
                "a list goes in brackets, as in sizes=[8,4]."
            )
        name, text = match[1], text[match.end() :]
        if name in arguments:
            raise UsageError(f"The argument {name} is given twice. Remove one.")
        written, value = _first_value(name, text)
        arguments[name] = written if name == "weights" and not isinstance(value, str) else value
        text = text[len(written) + 1 :]
    return arguments


def _first_value(name: str, text: str) -> tuple[str, Any]:
    """The first value in `text`, as written and as parsed."""
    candidates = _comma_prefixes(text)
    for written in candidates[:-1]:
        if _exists(_expanded(written)):
            return written, written
    try:
        value, end = json.JSONDecoder().raw_decode(text)
        too_deep = is_too_deep(value)
    except ValueError:
        value, end, too_deep = None, 0, False
    except RecursionError:
        too_deep = True
    if too_deep:
        raise UsageError(f"The value of {name} is nested over the limit of {DEEPEST} levels. Flatten it.")
    if end and not (rest := text[end:].partition(",")[0]).strip():
        return text[:end] + rest, value
    if text.startswith(("[", "{")):
        raise UsageError(
            f"The value of {name} is not valid JSON. Close its brackets, put text in double quotes, "
            "and quote the whole target for the shell."
        )
    return candidates[-1], candidates[-1].strip()


def _comma_prefixes(text: str) -> list[str]:
    """All of `text`, then what comes before each comma, longest first."""
    return [text, *(text[:index] for index in reversed(range(len(text))) if text[index] == ",")]


def _names_a_path(head: str) -> bool:
    location, _, function = head.rpartition(":")
    return _exists(_expanded(head.removeprefix("hf:"))) or (
        _is_dotted_name(function) and _exists(_expanded(location))
    )


def _is_dotted_name(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))


def _exists(text: str) -> bool:
    # Path.exists raises on text that is too long for a file name, and takes "" for the current folder.
    return os.path.exists(text)  # noqa: PTH110


def _is_file(text: str) -> bool:
    return os.path.isfile(text)  # noqa: PTH113


def _expanded(text: str) -> str:
    # The shell leaves a tilde alone after `hf:` or `weights=`. Path would also rewrite a hub name's slash.
    return os.path.expanduser(text)  # noqa: PTH111
