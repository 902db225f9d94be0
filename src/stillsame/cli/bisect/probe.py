"""Records the target at one version, in a process of its own."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from stillsame.api.record import recorded
from stillsame.cli.bisect.history import History, Setting, Unusable
from stillsame.cli.targets.inputs.choose import choose_inputs
from stillsame.cli.targets.load import load_target
from stillsame.cli.targets.spec import TargetSpec
from stillsame.cli.targets.target import Trust
from stillsame.core.progress import announce
from stillsame.errors import NotApplicable, StepFailed, UsageError
from stillsame.traces.model import Trace


@dataclass(frozen=True)
class Probe:
    history: History
    spec: TargetSpec
    python: Path
    device: str | None
    trust: Trust

    def trace(self, version: str, inputs_file: Path | None) -> Trace:
        setting = self.history.setting(version, self.spec)
        spec = replace(setting.spec, weights=self.spec.weights and str(Path(self.spec.weights).absolute()))
        announce(f"running {self.history.label(version)}")
        try:
            with _inherited(setting):
                target = load_target(spec, self.trust, self.device, self.python)
            try:
                if target.findings:
                    raise Unusable(f"its checkpoint does not load ({target.findings[0].message})")
                inputs = choose_inputs((target,), inputs_file, self.trust)
                return recorded(
                    target.model, inputs.first, batches=inputs.more or None, reset=None, full=False
                )
            finally:
                target.model.runner.link.process.close()
        except (UsageError, StepFailed, NotApplicable) as error:
            why = str(error).replace(spec.location, self.spec.location)
            raise Unusable(f"it does not run: {why.rstrip('.')}") from None


@contextmanager
def _inherited(setting: Setting) -> Iterator[None]:
    """The worker takes its path and directory from this process, as it starts."""
    before, folder = os.environ.get("PYTHONPATH"), Path.cwd()
    own = [Path(entry).absolute() for entry in (before or "").split(os.pathsep) if entry]
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, [*setting.paths, *own]))
    try:
        if setting.folder is not None:
            setting.folder.mkdir(parents=True, exist_ok=True)
            os.chdir(setting.folder)
        yield
    finally:
        os.chdir(folder)
        if before is None:
            del os.environ["PYTHONPATH"]
        else:
            os.environ["PYTHONPATH"] = before
