"""The `record` and `diff` commands. `diff` never loads a framework."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

import stillsame
from stillsame.cli.options import (
    COMMON_OPTIONS,
    JSON_OPTION,
    NO_VERDICT_EPILOG,
    TOLERANCE_OPTION,
    VERDICT_OPTIONS,
    loading,
    with_options,
)
from stillsame.cli.outputs import Outputs
from stillsame.cli.targets.spec import parse_target
from stillsame.cli.terminal import run_and_print
from stillsame.errors import UsageError

_DIFF_EPILOG = """\b
Exit codes: 0 same, 1 differs, 3 inconclusive,
            2 a mistake in the command or its files, 4 a fault in stillsame.
"""


@click.command(epilog=NO_VERDICT_EPILOG, short_help="Keep a trace of this model, to diff later.")
@click.argument("target")
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="The trace to write.",
)
@click.option("--full", is_flag=True, help="Keep every weight and every layer's results whole.")
@with_options(*COMMON_OPTIONS)
def record(target: str, output: Path, full: bool, devices: tuple[str, ...], **options: Any) -> int:
    """Keep a small trace of this model, to diff with one from another day, environment or framework.

    To run on the inputs of an earlier trace, pass that to --inputs.
    """
    from stillsame.cli.record_job import print_recorded, record_target
    from stillsame.traces.file import require_writable

    spec = parse_target(target)
    if len(set(devices)) > 1:
        raise UsageError("record uses one device. Give --device once.")
    require_writable(output)
    given = {**loading(options), "device": devices[0] if devices else None}
    print_recorded(lambda: record_target(spec, output, full=full, **given), as_json=options["as_json"])
    return 0


@click.command(epilog=_DIFF_EPILOG, short_help="Are these two traces of the same model?")
@click.argument("a", metavar="FILE", type=click.Path(path_type=Path))
@click.argument("b", metavar="FILE", type=click.Path(path_type=Path))
@with_options(TOLERANCE_OPTION, *VERDICT_OPTIONS, JSON_OPTION)
def diff(a: Path, b: Path, tolerance: float | None, accept: tuple[str, ...], **options: Any) -> int:
    """Are these two traces of the same model? If not, name the first layer and what changed there."""
    return run_and_print(
        lambda: stillsame.diff(a, b, accept=accept, tolerance=tolerance), f"diff {a} {b}", Outputs.of(options)
    )
