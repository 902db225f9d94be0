"""The `bisect` command."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import click

from stillsame.api.arguments import require_tolerance
from stillsame.cli.options import (
    COMMON_OPTIONS,
    EPILOG,
    TOLERANCE_OPTION,
    VERDICT_OPTIONS,
    loading,
    with_options,
)
from stillsame.cli.outputs import Outputs
from stillsame.cli.terminal import run_and_print
from stillsame.core.drafts import temporary_folder
from stillsame.errors import UsageError
from stillsame.report import AcceptRules, Report
from stillsame.targets.spec import parse_target


@click.command(epilog=EPILOG, short_help="Which release or commit changed this model?")
@click.argument("target")
@click.option("--good", required=True, metavar="V", help="A release or commit where the model was right.")
@click.option("--bad", required=True, metavar="V", help="A release or commit where it has changed.")
@click.option("--package", metavar="NAME", help="Search the releases of this package.")
@click.option(
    "--git",
    "repository",
    type=click.Path(path_type=Path),
    metavar="REPO",
    help="Search the commits of this Git repository.",
)
@with_options(TOLERANCE_OPTION, *VERDICT_OPTIONS, *COMMON_OPTIONS)
def bisect(
    target: str,
    good: str,
    bad: str,
    package: str | None,
    repository: Path | None,
    devices: tuple[str, ...],
    **options: Any,
) -> int:
    """Find the first release of a package, or commit of a repository, at which the model changes.

    Each version is tried in a separate folder. Your environment and working tree are not changed.
    """
    spec = parse_target(target)
    if (package is None) == (repository is None):
        raise UsageError("bisect searches one history. Give either --package NAME or --git REPO.")
    if spec.kind == "exported":
        raise UsageError(f"{spec.label} is an exported file. Give the function that builds the model.")
    if len(set(devices)) > 1:
        raise UsageError("bisect uses one device. Give --device once.")
    require_tolerance(options["tolerance"])
    given, rules = loading(options), AcceptRules(options["accept"])

    def work() -> Report:
        from stillsame.cli.bisect.bisection import Bisector, VersionRecorder
        from stillsame.cli.bisect.commits import Commits
        from stillsame.cli.bisect.programs import Interpreter
        from stillsame.cli.bisect.releases import Releases
        from stillsame.cli.bisect.search import History
        from stillsame.targets.inputs.files import require_readable

        require_readable([given["inputs_file"]], given["trust"])
        interpreter = Interpreter.at(given["python"] or Path(sys.executable))
        with temporary_folder() as folder:
            history: History
            if repository is not None:
                clones = folder / "clones"
                clones.mkdir()
                history = Commits(repository, good, bad, interpreter, clones)
            else:
                history = Releases(str(package), good, bad, interpreter)
            recorder = VersionRecorder(
                history, spec, interpreter.python, devices[0] if devices else None, given["trust"]
            )
            return Bisector(recorder, given["inputs_file"], options["tolerance"], rules, folder).run()

    return run_and_print(work, f"bisect {target}", Outputs.of(options))
