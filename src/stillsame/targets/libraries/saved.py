"""The files of a saved model, in a folder or on the hub, and what every library's loader asks of them."""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stillsame.core.limits import LARGEST_SETTINGS
from stillsame.errors import UsageError, one_line
from stillsame.targets.lfs import refuse_pointers
from stillsame.targets.pretrained import REPOSITORY_OPTIONS, options_in
from stillsame.targets.spec import TargetSpec
from stillsame.targets.target import Trust
from stillsame.targets.text import parsed_json, read_text


@dataclass(frozen=True)
class Saved:
    spec: TargetSpec

    @property
    def options(self) -> dict[str, Any]:
        return options_in(self.spec.arguments, REPOSITORY_OPTIONS)

    def file(self, name: str) -> Path | None:
        """None if there is none, or the model cannot be reached at all, which its loader explains."""
        if Path(self.spec.location).is_dir():
            path = Path(self.spec.location, self.options.get("subfolder", ""), name)
            return path if path.is_file() else None
        hub = imported("huggingface_hub", self.spec)
        try:
            return Path(hub.hf_hub_download(self.spec.location, name, **self.options))
        except (hub.errors.EntryNotFoundError, OSError, ValueError):
            return None

    def settings(self, name: str) -> dict[str, Any]:
        if (path := self.file(name)) is None:
            return {}
        remedy = "Save the model again."
        found = parsed_json(read_text(path, 64 * LARGEST_SETTINGS, remedy), path, remedy)
        return found if isinstance(found, dict) else {}

    def safe_weights(self, trust: Trust, *names: str) -> Path | None:
        """The first of these safetensors files. None only where the user allows pickled weights."""
        if found := next(filter(None, map(self.file, names)), None):
            refuse_pointers(found)
        elif not trust.pickle:
            raise UsageError(
                f"{self.spec.label} has no {names[0]}, and unpickling other weights could run code. "
                "If it has some that you trust, pass --trust-pickle."
            )
        return found


def imported(module: str, spec: TargetSpec, otherwise: str = "") -> Any:
    try:
        return importlib.import_module(module)
    except Exception as error:  # a torchvision that does not match torch raises RuntimeError
        package = module.replace("_", "-")
        absent = isinstance(error, ModuleNotFoundError) and error.name == module
        problem = "is not installed" if absent else f"fails to import ({one_line(error, 120)})"
        raise UsageError(
            f"{spec.label} needs {package}, which {problem}. Run pip install {package}{otherwise}."
        ) from None
