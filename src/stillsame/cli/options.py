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
  model.py:build, pkg.module:build   your function, returning (model, inputs)
  hf:OWNER/NAME, FOLDER              a Hugging Face model, on the hub or saved
  model.onnx, model.pt2, model.pt    ONNX, torch.export or TorchScript
  model.xml, .tflite, .pte, .keras   OpenVINO, LiteRT, ExecuTorch or Keras
  model.gguf                         a llama.cpp model (compare and summary)
  http://HOST:PORT                   a running server (compare and record)
  model.safetensors, weights.pt      weights alone (compare and summary)
Add arguments after commas: model.py:build,depth=4,weights=model.safetensors
"""
EXIT_CODES = """\b
Exit codes: 0 same, 1 differs, 3 inconclusive (could not decide),
            2 a mistake in the command or its files, 4 a bug in stillsame.
"""
EPILOG = f"{_TARGETS}\n{EXIT_CODES}"
NO_VERDICT_EPILOG = f"""{_TARGETS}
Exit codes: 0 done, 2 a mistake in the command or its files, 4 a bug in stillsame.
"""

CHECKS_OPTION = click.option(
    "--checks", multiple=True, metavar="A,B", help="Run only these checks, named as in the report."
)
TOLERANCE_OPTION = click.option(
    "--tolerance",
    type=float,
    metavar="GAP",
    help="Allow this relative difference, for a change that you made on purpose. Rounding needs none.",
)
JSON_OPTION = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
VERDICT_OPTIONS = (
    click.option(
        "--accept",
        multiple=True,
        metavar="RULE",
        help="Do not fail on this kind of finding, as in quantisation or parameter:head.*. "
        "The report shows each kind in brackets. May be repeated.",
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
        help="Run on your own data: arrays (.npy, .npz, .safetensors, .json), texts or chats (.txt, .jsonl, "
        ".csv, .tsv, .parquet), images or audio (a file or a folder), or the inputs of a trace.",
    ),
    click.option("--column", metavar="NAME", help="Read this column, if --inputs is a table."),
    click.option(
        "--device", "devices", multiple=True, metavar="DEVICE", help="Run on this device, as in cuda:0."
    ),
    click.option(
        "--python",
        "pythons",
        multiple=True,
        metavar="INTERPRETER",
        help="Run the model with this Python or virtual environment, which does not need stillsame "
        "installed. '-' means the current one.",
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
