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
    EXIT_CODES,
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


@click.group(context_settings={"help_option_names": ["-h", "--help"]}, epilog=EPILOG)
@click.version_option(package_name="stillsame", message="stillsame %(version)s")
def commands() -> None:
    """Is this still the same model?

    When a model's outputs shift, stillsame tells rounding from a real change, and names the layer and the
    cause. To start, compare two models or check one:

    \b
      stillsame compare hf:distilbert/distilgpt2 model.onnx
      stillsame check model.py:build
    """


@commands.command(epilog=EPILOG, short_help="Are these two the same model?")
@click.argument("a", metavar="TARGET")
@click.argument("b", metavar="TARGET")
@TOLERANCE_OPTION
@click.option(
    "--precision",
    metavar="TYPE",
    help="The precision that the second model computes in, such as float16, int8 or q8_0. "
    "Needed only if its weights and outputs do not show it.",
)
@click.option("--gradients", is_flag=True, help="Also compare the gradients of parameters and inputs.")
@click.option("--timing", is_flag=True, help="Also time both models, and name the layer that slowed most.")
@click.option(
    "--timing-budget",
    type=click.FloatRange(min=0),
    metavar="SHARE",
    help="Fail if the second model is slower by more than this. 0.1 means 10%.",
)
@click.option(
    "--search",
    is_flag=True,
    help="If they agree, spend up to a minute trying other lengths, batch sizes and image sizes.",
)
@click.option("--max-length", type=click.IntRange(min=1), metavar="N", help="Try inputs of up to N tokens.")
@click.option(
    "--map",
    "map_file",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help='Pair layers that have different names, with JSON such as {"encoder.0": "blocks.0"}. Optional.',
)
@with_options(CHECKS_OPTION, *VERDICT_OPTIONS, *COMMON_OPTIONS)
def compare(
    a: str, b: str, tolerance: float | None, map_file: Path | None, devices: tuple[str, ...], **options: Any
) -> int:
    """Are these two the same model? If not, name the first layer that differs, and why.

    The report calls the first model a and the second b. If you give --python, --device or --inputs twice,
    the first is for a and the second for b.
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


@commands.command(epilog=EPILOG, short_help="Does this model survive saving, loading and moving?")
@click.argument("target", required=False)
@click.option(
    "--batch-axis",
    type=click.IntRange(min=0),
    metavar="N",
    help="The batch axis of the inputs, if stillsame gets it wrong.",
)
@click.option(
    "--dynamic-axes",
    multiple=True,
    metavar="INPUT=AXES",
    help="Axes whose size may change after compiling or exporting, as in input_ids=0,1. May be repeated.",
)
@with_options(CHECKS_OPTION, *VERDICT_OPTIONS, *COMMON_OPTIONS)
def check(target: str | None, **options: Any) -> int:
    """Does this model give the same results after saving, loading, copying and moving?

    It also checks batching, padding, seeding and generation. To try converting it too, pass --checks with
    compile, export, torchscript or onnx.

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


@commands.command(epilog=NO_VERDICT_EPILOG, short_help="Save what this model computes, to diff later.")
@click.argument("target")
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Write the trace to this file.",
)
@click.option("--full", is_flag=True, help="Also store all weights and activations. The file gets large.")
@with_options(*COMMON_OPTIONS)
def record(target: str, output: Path, full: bool, devices: tuple[str, ...], **options: Any) -> int:
    """Save a trace: a small file that records what this model computes, layer by layer.

    Record one before and one after a change, such as a library upgrade, and compare them with diff. To reuse
    the inputs of an earlier trace, pass it to --inputs.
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


@commands.command(epilog=EXIT_CODES, short_help="Did the model change between two recorded traces?")
@click.argument("a", metavar="FILE", type=click.Path(path_type=Path))
@click.argument("b", metavar="FILE", type=click.Path(path_type=Path))
@with_options(TOLERANCE_OPTION, *VERDICT_OPTIONS, JSON_OPTION)
def diff(a: Path, b: Path, tolerance: float | None, accept: tuple[str, ...], **options: Any) -> int:
    """Compare two files written by record. If the model changed, name the first layer that differs."""
    return run_and_print(
        lambda: stillsame.diff(a, b, accept=accept, tolerance=tolerance), f"diff {a} {b}", Outputs.of(options)
    )
