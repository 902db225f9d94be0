"""What a case is, and how an answer to it is scored."""

import contextlib
import io
import json
import re
from dataclasses import dataclass
from pathlib import Path

from real_bugs.releases import INSTALLED, inside, python_with

MODELS = Path(__file__).parent / "models"
# These describe the run, or list places and settings that may be harmless. A word in them names no cause.
_NO_CAUSE = {
    *("also_at", "added_errors", "checks", "config", "environment", "layer_type", "output", "proof"),
    *("settings", "traceback"),
}


class NotReproduced(Exception):
    """Plain code does not show what the report says, so the case cannot judge stillsame."""


@dataclass(frozen=True)
class Command:
    """A stillsame command as the reporter would have typed it."""

    line: str
    on: str = INSTALLED
    """The releases in stillsame's own environment."""
    pythons: tuple[str, ...] = ()
    """The releases of each `--python`."""

    def report(self):
        arguments = [f"{MODELS}/{word}" if ".py:" in word else word for word in self.line.split()]
        for releases in self.pythons:
            arguments += ["--python", python_with(releases)]
        return inside(self.on, _run, arguments)


def _run(arguments):
    from stillsame.cli import main

    with (
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()) as errors,
    ):
        code = main([*arguments, "--json"])
    if code in (0, 1, 3):
        return json.loads(out.getvalue())
    return {"verdict": "error", "findings": [], "notes": [errors.getvalue()[-2000:]]}


class Case:
    """One public report. The expected answers are model-labelled, from the report and its fix."""

    report: str
    bug: Command | None = None
    """Must give `differs`. None if the report was no bug."""
    twin: Command | None = None
    """Must give `same`: the command on a release with the fix, or the report that was no bug."""
    place: str | None = None
    """A pattern for the first finding's `where`. None if no layer or stage is at fault."""
    cause: tuple[str, ...] = ()
    """Patterns that must all be in the first finding's words."""

    def prove(self):
        """Writes the files that the commands need, and says what plain code shows."""
        raise NotImplementedError

    def score(self, reports):
        """From the reports of `bug` and `twin`, under those keys. A mark that does not apply is left out."""
        marks = {"twin": reports["twin"]["verdict"]} if "twin" in reports else {}
        if "bug" not in reports:
            return marks
        found = reports["bug"]["verdict"] == "differs"
        first = reports["bug"]["findings"][0] if found else {}
        marks["found"] = found
        if self.place is not None:
            marks["located"] = found and bool(re.search(self.place, first["where"] or ""))
        marks["named"] = found and all(re.search(each, _words(first), re.I) for each in self.cause)
        said = f"{first['kind']} at {first['where']}" if found else reports["bug"]["verdict"]
        return {**marks, "said": said}


def _words(finding):
    evidence = [value for name, value in finding["evidence"].items() if name not in _NO_CAUSE]
    return " ".join(
        map(str, [finding["kind"], finding["where"], finding["message"], finding["fix"], *evidence])
    )


def require(shown, witness):
    if not shown:
        raise NotReproduced(witness)
    return witness


def require_gaps(bug, twin=None):
    """The largest differences in the outputs, with the bug and on the release with the fix."""
    witness = f"outputs off by {bug:.2g}" + ("" if twin is None else f", and by {twin:.2g} with the fix")
    return require(not bug < 1e-3 and (twin or 0) < 1e-4, witness)
