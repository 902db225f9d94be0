"""The commands and their options. Nothing here loads a framework until a command runs."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from stillsame.cli.terminal import print_summary, run_and_print
from stillsame.errors import UsageError, one_line
from stillsame.report import AcceptRules, Report
from stillsame.report.summary import Summary
from stillsame.targets.spec import parse_target
from stillsame.targets.target import Trust

_TARGETS = """\b
A TARGET is one of:
  model.py:build, package.module:build   a function that returns (model, inputs)
  hf:distilbert/distilgpt2, FOLDER       a transformers model
  model.onnx, model.pt2, model.pt        an ONNX, torch.export or TorchScript file
Arguments follow commas: model.py:build,depth=4,weights=model.safetensors
"""
_EPILOG = f"""{_TARGETS}
\b
Exit codes: 0 same, 1 differs, 3 inconclusive,
            2 a mistake in the command or its files, 4 a fault in stillsame.
"""
_SUMMARY_EPILOG = f"""{_TARGETS}
Exit codes: 0, or 2 for a mistake in the command or its files, 4 for a fault in stillsame.
"""

_VERDICT_OPTIONS = (
    click.option("--checks", multiple=True, metavar="A,B", help="Run only these checks."),
    click.option(
        "--accept",
        multiple=True,
        metavar="RULE",
        help="A finding that is intended, as KIND or KIND:WHERE-GLOB. May be repeated.",
    ),
)
_COMMON_OPTIONS = (
    click.option(
        "--inputs",
        "input_files",
        multiple=True,
        type=click.Path(path_type=Path),
        metavar="FILE",
        help="Run on this .npy, .npz, .safetensors or .json file, or .txt with a prompt a line.",
    ),
    click.option("--device", "devices", multiple=True, metavar="DEVICE", help="Run there, as in cuda:0."),
    click.option("--json", "as_json", is_flag=True, help="Print the result as JSON."),
    click.option("--trust-pickle", is_flag=True, help="Allow unpickling files, which can run code."),
    click.option("--trust-remote-code", is_flag=True, help="Allow running a hub model's own code."),
)

_Command = Callable[..., int]


def _options(*options: Callable[[_Command], _Command]) -> Callable[[_Command], _Command]:
    def add(command: _Command) -> _Command:
        for option in reversed(options):
            command = option(command)
        return command

    return add


@click.group(context_settings={"help_option_names": ["-h", "--help"]}, epilog=_EPILOG)
@click.version_option(package_name="stillsame", message="stillsame %(version)s")
def commands() -> None:
    """Is this still the same model?"""


@commands.command(epilog=_EPILOG, short_help="Are these two the same model?")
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
@_options(*_VERDICT_OPTIONS, *_COMMON_OPTIONS)
def compare(
    a: str, b: str, tolerance: float | None, map_file: Path | None, devices: tuple[str, ...], **options: Any
) -> int:
    """Are these two the same model? If not, name the first layer that differs.

    Given twice, --device and --inputs apply to the first target, then the second.
    """
    specs = parse_target(a), parse_target(b)
    if len(devices) > 2:
        raise UsageError("--device is given more than twice. Give one for both sides, or one for each.")
    if tolerance is not None and not (math.isfinite(tolerance) and tolerance >= 0):
        raise UsageError(f"--tolerance {tolerance} is not a relative gap. Give a number such as 0.01.")
    if others := [name for name in _check_names(options["checks"]) or () if name != "outputs"]:
        raise UsageError(f"compare has no check {others[0]!r}; it runs 'outputs' alone. Leave out --checks.")
    files, accept = _input_files(options), AcceptRules(options["accept"])
    if len(options["input_files"]) > 2:
        raise UsageError("--inputs is given more than twice. Give one for both sides, or one for each.")
    if not files and all(spec.kind == "exported" for spec in specs):
        raise UsageError("Both targets are exported files, so neither gives inputs. Pass --inputs FILE.")
    names = None if map_file is None else _name_map(map_file)

    def work() -> Report:
        from stillsame.cli.jobs import compare_targets

        sides = (devices[0], devices[-1]) if devices else (None, None)
        return compare_targets(
            specs,
            devices=sides,
            tolerance=tolerance,
            input_files=files,
            names=names,
            accept=accept,
            trust=_trust(options),
        )

    return run_and_print(work, as_json=options["as_json"])


@commands.command(epilog=_EPILOG, short_help="Does this model survive what should leave it alone?")
@click.argument("target")
@click.option("--batch-axis", type=click.IntRange(min=0), help="The batch axis, if it is found wrongly.")
@_options(*_VERDICT_OPTIONS, *_COMMON_OPTIONS)
def check(target: str, batch_axis: int | None, devices: tuple[str, ...], **options: Any) -> int:
    """Does this model survive what should leave it alone, such as saving and loading?"""
    spec = parse_target(target)
    if len(set(devices)) > 1:
        raise UsageError("check runs on one device. Give --device once, or use compare for two.")
    checks = _check_names(options["checks"])
    shared = {**_loading(options), "accept": AcceptRules(options["accept"])}

    def work() -> Report:
        from stillsame.cli.jobs import check_target

        return check_target(
            spec, device=devices[0] if devices else None, checks=checks, batch_axis=batch_axis, **shared
        )

    return run_and_print(work, as_json=options["as_json"])


@commands.command(epilog=_SUMMARY_EPILOG, short_help="What is in this model?")
@click.argument("target")
@click.option(
    "--depth",
    type=click.IntRange(min=0),
    metavar="N",
    help="Show this many levels of the tree. By default, as many as keep it short.",
)
@_options(*_COMMON_OPTIONS)
def summary(target: str, depth: int | None, devices: tuple[str, ...], **options: Any) -> int:
    """What is in this model? List its layers, output shapes, parameters and memory."""
    spec = parse_target(target)
    if len(set(devices)) > 1:
        raise UsageError("summary uses one device. Give --device once.")
    loading = _loading(options)

    def work() -> Summary:
        from stillsame.cli.summary_job import summarise_target

        return summarise_target(spec, device=devices[0] if devices else None, depth=depth, **loading)

    print_summary(work, as_json=options["as_json"])
    return 0


def _loading(options: dict[str, Any]) -> dict[str, Any]:
    """The arguments of the jobs on one target, checked before it is loaded."""
    files = _input_files(options)
    if len(files) > 1:
        raise UsageError("--inputs names different files, which only compare takes. Give one file.")
    return {"inputs_file": files[0] if files else None, "trust": _trust(options)}


def _trust(options: dict[str, Any]) -> Trust:
    return Trust(pickle=options["trust_pickle"], remote_code=options["trust_remote_code"])


def _input_files(options: dict[str, Any]) -> tuple[Path, ...]:
    files: tuple[Path, ...] = options["input_files"]
    for file in files:
        if not file.is_file():
            raise UsageError(f"--inputs {file} is not a file. Check the path, which starts at {Path.cwd()}.")
    return files[:1] if all(file.samefile(files[0]) for file in files) else files


def _name_map(file: Path) -> dict[str, str]:
    remedy = 'Write a JSON object of module paths, as in {"encoder.0": "blocks.0"}.'
    try:
        names = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"--map {file} cannot be read ({one_line(error, 100)}). {remedy}") from None
    if not isinstance(names, dict) or not all(isinstance(path, str) for path in names.values()):
        raise UsageError(f"--map {file} does not map names to names. {remedy}")
    return names


def _check_names(given: tuple[str, ...]) -> list[str] | None:
    names = [name.strip() for text in given for name in text.split(",") if name.strip()]
    if given and not names:
        raise UsageError("--checks names no check. Write names with commas, as in repeat,state-dict.")
    return names or None
