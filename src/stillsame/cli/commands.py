"""The commands. Nothing here loads a framework until a command runs, and `diff` never does."""

from __future__ import annotations

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

import stillsame
from stillsame.api.arguments import compare_checks, require_budget
from stillsame.api.compare_models import Options
from stillsame.checks.context import Options as CheckOptions
from stillsame.cli.config import check_project
from stillsame.cli.options import (
    CHECKS_OPTION,
    COMMON_OPTIONS,
    EPILOG,
    JSON_OPTION,
    NO_VERDICT_EPILOG,
    TOLERANCE_OPTION,
    VERDICT_OPTIONS,
    check_names,
    input_files,
    interpreters,
    loading,
    trust_of,
    with_options,
)
from stillsame.cli.outputs import Outputs
from stillsame.cli.terminal import print_result, quietly, run_and_print, run_and_print_all
from stillsame.core.limits import LARGEST_SETTINGS
from stillsame.errors import UsageError
from stillsame.report import AcceptRules, Report, summary_text
from stillsame.report.summary import Summary
from stillsame.targets.spec import TargetSpec, parse_target
from stillsame.targets.text import parsed_json, read_text

_DIFF_EPILOG = """\b
Exit codes: 0 same, 1 differs, 3 inconclusive,
            2 a mistake in the command or its files, 4 a fault in stillsame.
"""


@click.group(context_settings={"help_option_names": ["-h", "--help"]}, epilog=EPILOG)
@click.version_option(package_name="stillsame", message="stillsame %(version)s")
def commands() -> None:
    """Is this still the same model?"""


@commands.command(epilog=EPILOG, short_help="Are these two the same model?")
@click.argument("a", metavar="TARGET")
@click.argument("b", metavar="TARGET")
@TOLERANCE_OPTION
@click.option(
    "--precision",
    metavar="TYPE",
    help="What the second target works in, if it does not show it: float16, bfloat16, int8, q8_0 and others.",
)
@click.option("--gradients", is_flag=True, help="Also compare the gradients of parameters and inputs.")
@click.option("--timing", is_flag=True, help="Also time the two, and name the layer that slowed most.")
@click.option(
    "--timing-budget",
    type=click.FloatRange(min=0),
    metavar="SHARE",
    help="The slowdown to allow, such as 0.1.",
)
@click.option(
    "--search", is_flag=True, help="If they agree, try other lengths, batch and image sizes for a minute."
)
@click.option("--max-length", type=click.IntRange(min=1), metavar="N", help="The longest input to make.")
@click.option(
    "--map",
    "map_file",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="A JSON object from module paths of the first target to those of the second.",
)
@with_options(CHECKS_OPTION, *VERDICT_OPTIONS, *COMMON_OPTIONS)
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
    checks = compare_checks(check_names(options["checks"])) or ()
    require_budget(options["timing_budget"])
    files, accept = input_files(options), AcceptRules(options["accept"])
    if len(options["input_files"]) > 2:
        raise UsageError("--inputs is given more than twice. Give one for both sides, or one for each.")
    if not files and all(spec.kind == "exported" for spec in specs):
        raise UsageError("Both targets are exported files, so neither gives inputs. Pass --inputs FILE.")
    pythons = _sides_interpreters(interpreters(options), specs)
    judging = Options(
        accept,
        tolerance,
        names=None if map_file is None else _name_map(map_file),
        gradients=options["gradients"] or "gradients" in checks,
        timing=options["timing"] or "cost" in checks,
        timing_budget=options["timing_budget"],
        search=options["search"],
        max_length=options["max_length"],
        checks=checks or None,
        precision=options["precision"],
    ).for_targets(specs)

    def work() -> Report:
        from stillsame.api.compare_targets import Comparison, compare_targets

        sides = (devices[0], devices[-1]) if devices else (None, None)
        return compare_targets(Comparison(specs, judging, sides, pythons, trust_of(options), files))

    return run_and_print(work, f"compare {a} {b}", Outputs.of(options))


@commands.command(epilog=EPILOG, short_help="Does this model survive what should leave it alone?")
@click.argument("target", required=False)
@click.option("--batch-axis", type=click.IntRange(min=0), help="The batch axis, if it is found wrongly.")
@click.option(
    "--dynamic-axes",
    multiple=True,
    metavar="INPUT=AXES",
    help="For compile and the exports: axes whose size may change, as in input_ids=0,1. May be repeated.",
)
@with_options(CHECKS_OPTION, *VERDICT_OPTIONS, *COMMON_OPTIONS)
def check(target: str | None, **options: Any) -> int:
    """Does this model survive what should leave it alone, such as saving and loading?

    With no TARGET, check each model under [tool.stillsame] in pyproject.toml.
    """
    if len(set(options["devices"])) > 1:
        raise UsageError("check runs on one device. Give --device once, or use compare for two.")
    if target is None:
        return run_and_print_all(check_project(_checking, options), Outputs.of(options))
    return run_and_print(_checking(target, options), f"check {target}", Outputs.of(options))


def _checking(target: str, options: dict[str, Any]) -> Callable[[], Report]:
    spec = parse_target(target)
    given = {
        **loading(options),
        "accept": AcceptRules(options["accept"]),
        "checks": check_names(options["checks"]),
        "device": next(iter(options["devices"]), None),
    }
    dynamic = dict(map(_axes, options["dynamic_axes"])) or None
    axes = CheckOptions(batch_axis=options["batch_axis"], dynamic_axes=dynamic)

    def work() -> Report:
        from stillsame.api.check_target import check_target

        return check_target(spec, axes, **given)

    return work


def _axes(text: str) -> tuple[str | int, list[int]]:
    name, _, axes = (part.strip() for part in text.partition("="))
    if not (name and all(axis.strip().isdecimal() for axis in axes.split(","))):
        raise UsageError(
            f"--dynamic-axes {text} names no axes. Write an input and its axes, as in input_ids=0,1."
        )
    return int(name) if name.isdecimal() else name, list(map(int, axes.split(",")))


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
        from stillsame.api.summary_target import summarise_target

        return summarise_target(spec, device=devices[0] if devices else None, depth=depth, **given)

    found = quietly(work)
    print_result(found.to_dict(), summary_text.render(found), as_json=options["as_json"])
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
    names = parsed_json(read_text(file, LARGEST_SETTINGS, remedy), file, remedy)
    if not isinstance(names, dict) or not all(isinstance(path, str) for path in names.values()):
        raise UsageError(f"--map {file} does not map names to names. {remedy}")
    return names


@commands.command(epilog=NO_VERDICT_EPILOG, short_help="Keep a trace of this model, to diff later.")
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
    from stillsame.cli.jobs import print_recorded, record_target
    from stillsame.traces.file import require_writable

    spec = parse_target(target)
    if len(set(devices)) > 1:
        raise UsageError("record uses one device. Give --device once.")
    require_writable(output)
    given = {**loading(options), "device": devices[0] if devices else None}
    print_recorded(lambda: record_target(spec, output, full=full, **given), as_json=options["as_json"])
    return 0


@commands.command(epilog=_DIFF_EPILOG, short_help="Are these two traces of the same model?")
@click.argument("a", metavar="FILE", type=click.Path(path_type=Path))
@click.argument("b", metavar="FILE", type=click.Path(path_type=Path))
@with_options(TOLERANCE_OPTION, *VERDICT_OPTIONS, JSON_OPTION)
def diff(a: Path, b: Path, tolerance: float | None, accept: tuple[str, ...], **options: Any) -> int:
    """Are these two traces of the same model? If not, name the first layer and what changed there."""
    return run_and_print(
        lambda: stillsame.diff(a, b, accept=accept, tolerance=tolerance), f"diff {a} {b}", Outputs.of(options)
    )
