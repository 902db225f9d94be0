"""The commands. Nothing here loads a framework until a command runs."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

import click

from stillsame.cli.options import (
    COMMON_OPTIONS,
    EPILOG,
    NO_VERDICT_EPILOG,
    VERDICT_OPTIONS,
    check_names,
    input_files,
    interpreters,
    loading,
    trust_of,
    with_options,
)
from stillsame.cli.terminal import print_summary, run_and_print
from stillsame.errors import UsageError, one_line
from stillsame.report import AcceptRules, Report
from stillsame.report.summary import Summary
from stillsame.targets.spec import TargetSpec, parse_target


@click.group(context_settings={"help_option_names": ["-h", "--help"]}, epilog=EPILOG)
@click.version_option(package_name="stillsame", message="stillsame %(version)s")
def commands() -> None:
    """Is this still the same model?"""


@commands.command(epilog=EPILOG, short_help="Are these two the same model?")
@click.argument("a", metavar="TARGET")
@click.argument("b", metavar="TARGET")
@click.option("--tolerance", type=float, help="The relative gap allowed for a change made on purpose.")
@click.option(
    "--map",
    "map_file",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="A JSON object from module paths of the first target to those of the second.",
)
@with_options(*VERDICT_OPTIONS, *COMMON_OPTIONS)
def compare(
    a: str, b: str, tolerance: float | None, map_file: Path | None, devices: tuple[str, ...], **options: Any
) -> int:
    """Are these two the same model? If not, name the first layer that differs.

    Given twice, --python, --device and --inputs apply to the first target, then the second.
    """
    specs = parse_target(a), parse_target(b)
    if len(devices) > 2:
        raise UsageError("--device is given more than twice. Give one for both sides, or one for each.")
    if tolerance is not None and not (math.isfinite(tolerance) and tolerance >= 0):
        raise UsageError(f"--tolerance {tolerance} is not a relative gap. Give a number such as 0.01.")
    if others := [name for name in check_names(options["checks"]) or () if name != "outputs"]:
        raise UsageError(f"compare has no check {others[0]!r}; it runs 'outputs' alone. Leave out --checks.")
    files, accept = input_files(options), AcceptRules(options["accept"])
    if len(options["input_files"]) > 2:
        raise UsageError("--inputs is given more than twice. Give one for both sides, or one for each.")
    if not files and all(spec.kind == "exported" for spec in specs):
        raise UsageError("Both targets are exported files, so neither gives inputs. Pass --inputs FILE.")
    pythons = _sides_interpreters(interpreters(options), specs)
    names = None if map_file is None else _name_map(map_file)

    def work() -> Report:
        from stillsame.cli.jobs import compare_targets

        sides = (devices[0], devices[-1]) if devices else (None, None)
        return compare_targets(
            specs,
            devices=sides,
            pythons=pythons,
            tolerance=tolerance,
            input_files=files,
            names=names,
            accept=accept,
            trust=trust_of(options),
        )

    return run_and_print(work, as_json=options["as_json"])


@commands.command(epilog=EPILOG, short_help="Does this model survive what should leave it alone?")
@click.argument("target")
@click.option("--batch-axis", type=click.IntRange(min=0), help="The batch axis, if it is found wrongly.")
@with_options(*VERDICT_OPTIONS, *COMMON_OPTIONS)
def check(target: str, batch_axis: int | None, devices: tuple[str, ...], **options: Any) -> int:
    """Does this model survive what should leave it alone, such as saving and loading?"""
    spec = parse_target(target)
    if len(set(devices)) > 1:
        raise UsageError("check runs on one device. Give --device once, or use compare for two.")
    checks = check_names(options["checks"])
    shared = {**loading(options), "accept": AcceptRules(options["accept"])}

    def work() -> Report:
        from stillsame.cli.jobs import check_target

        return check_target(
            spec, device=devices[0] if devices else None, checks=checks, batch_axis=batch_axis, **shared
        )

    return run_and_print(work, as_json=options["as_json"])


@commands.command(epilog=NO_VERDICT_EPILOG, short_help="What is in this model?")
@click.argument("target")
@click.option(
    "--depth",
    type=click.IntRange(min=0),
    metavar="N",
    help="Show this many levels of the tree. By default, as many as keep it short.",
)
@with_options(*COMMON_OPTIONS)
def summary(target: str, depth: int | None, devices: tuple[str, ...], **options: Any) -> int:
    """What is in this model? List its layers, output shapes, parameters and memory."""
    spec = parse_target(target)
    if len(set(devices)) > 1:
        raise UsageError("summary uses one device. Give --device once.")
    given = loading(options)

    def work() -> Summary:
        from stillsame.cli.summary_job import summarise_target

        return summarise_target(spec, device=devices[0] if devices else None, depth=depth, **given)

    print_summary(work, as_json=options["as_json"])
    return 0


def _sides_interpreters(
    given: list[Path | None], specs: tuple[TargetSpec, TargetSpec]
) -> tuple[Path | None, Path | None]:
    if len(given) > 2:
        raise UsageError("--python is given more than twice. Give one for both sides, or one for each.")
    a, b = (given[0], given[-1]) if given else (None, None)
    if len(given) == 1 and (specs[0].kind == "exported") != (specs[1].kind == "exported"):
        return (None, b) if specs[0].kind == "exported" else (a, None)  # a file always runs here
    return a, b


def _name_map(file: Path) -> dict[str, str]:
    remedy = 'Write a JSON object of module paths, as in {"encoder.0": "blocks.0"}.'
    try:
        names = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"--map {file} cannot be read ({one_line(error, 100)}). {remedy}") from None
    if not isinstance(names, dict) or not all(isinstance(path, str) for path in names.values()):
        raise UsageError(f"--map {file} does not map names to names. {remedy}")
    return names
