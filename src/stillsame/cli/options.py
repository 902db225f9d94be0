"""The options and help text that commands share, and the checks on their values."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from stillsame.backends.remote.process import find_interpreter
from stillsame.cli.outputs import OUTPUT_OPTIONS
from stillsame.errors import UsageError
from stillsame.targets.inputs.paths import with_column
from stillsame.targets.target import Trust

_TARGETS = """\b
A TARGET is one of:
  model.py:build, package.module:build   a function that returns (model, inputs)
  hf:distilbert/distilgpt2, FOLDER       a transformers, sentence-transformers, PEFT, timm or diffusers model
  model.onnx, model.pt2, model.pt        an ONNX, torch.export or TorchScript file
  model.xml, model.tflite, model.pte     an OpenVINO, LiteRT or ExecuTorch file
  model.safetensors, weights.pt          a checkpoint with no code, for compare and summary
Arguments follow commas: model.py:build,depth=4,weights=model.safetensors
"""
EPILOG = f"""{_TARGETS}
\b
Exit codes: 0 same, 1 differs, 3 inconclusive,
            2 a mistake in the command or its files, 4 a fault in stillsame.
"""
NO_VERDICT_EPILOG = f"""{_TARGETS}
Exit codes: 0, or 2 for a mistake in the command or its files, 4 for a fault in stillsame.
"""

CHECKS_OPTION = click.option("--checks", multiple=True, metavar="A,B", help="Run only these checks.")
TOLERANCE_OPTION = click.option(
    "--tolerance", type=float, help="The relative gap allowed for a change made on purpose."
)
JSON_OPTION = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
VERDICT_OPTIONS = (
    click.option(
        "--accept",
        multiple=True,
        metavar="RULE",
        help="A finding that is intended, as KIND or KIND:WHERE-GLOB. May be repeated.",
    ),
    *OUTPUT_OPTIONS,
)
COMMON_OPTIONS = (
    click.option(
        "--inputs",
        "input_files",
        multiple=True,
        type=click.Path(path_type=Path),
        metavar="FILE",
        help="Run on arrays (.npy, .npz, .safetensors, .json), texts or chats (.txt, .jsonl, .csv, .tsv, "
        ".parquet), images or audio (a file or a folder), or a trace.",
    ),
    click.option("--column", metavar="NAME", help="The column of --inputs to read."),
    click.option("--device", "devices", multiple=True, metavar="DEVICE", help="Run there, as in cuda:0."),
    click.option(
        "--python",
        "pythons",
        multiple=True,
        metavar="INTERPRETER",
        help="Run the model in that environment, which needs no stillsame. '-' is this one.",
    ),
    JSON_OPTION,
    click.option("--trust-pickle", is_flag=True, help="Allow unpickling files, which can run code."),
    click.option("--trust-remote-code", is_flag=True, help="Allow running a hub model's own code."),
)

_Command = Callable[..., int]


def with_options(*options: Callable[[_Command], _Command]) -> Callable[[_Command], _Command]:
    def add(command: _Command) -> _Command:
        for option in reversed(options):
            command = option(command)
        return command

    return add


def loading(options: dict[str, Any]) -> dict[str, Any]:
    """The arguments of the jobs on one target, checked before it is loaded."""
    files = input_files(options)
    if len(files) > 1:
        raise UsageError("--inputs names different files, which only compare takes. Give one file.")
    pythons = set(interpreters(options))
    if len(pythons) > 1:
        raise UsageError("--python names different interpreters, which only compare takes. Give one.")
    python = pythons.pop() if pythons else None
    return {"inputs_file": files[0] if files else None, "trust": trust_of(options), "python": python}


def interpreters(options: dict[str, Any]) -> list[Path | None]:
    """None stands for this process."""
    return [None if name == "-" else find_interpreter(name) for name in options["pythons"]]


def trust_of(options: dict[str, Any]) -> Trust:
    return Trust(pickle=options["trust_pickle"], remote_code=options["trust_remote_code"])


def input_files(options: dict[str, Any]) -> tuple[Path, ...]:
    files: tuple[Path, ...] = options["input_files"]
    for file in files:
        if not (file.is_file() or file.is_dir()):
            raise UsageError(f"--inputs {file} is not a file. Check the path, which starts at {Path.cwd()}.")
    files = with_column(files, options.get("column"))
    return files[:1] if all(file.samefile(files[0]) for file in files) else files


def check_names(given: tuple[str, ...]) -> list[str] | None:
    names = [name.strip() for text in given for name in text.split(",") if name.strip()]
    if given and not names:
        raise UsageError("--checks names no check. Write names with commas, as in repeat,state-dict.")
    return names or None
