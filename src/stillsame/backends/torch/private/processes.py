"""What a process of `multiprocessing`, and so a data loader's worker, is about to run."""

from __future__ import annotations

from multiprocessing.process import BaseProcess
from typing import Any


def process_target(process: BaseProcess) -> Any:
    return vars(process).get("_target")


def set_process_target(process: BaseProcess, target: Any) -> None:
    vars(process)["_target"] = target
