"""What is looked at in a PyTorch archive before PyTorch's own loader gets it."""

from __future__ import annotations

import ast
import io
import json
import logging
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from stillsame.backends.torch import private
from stillsame.errors import UsageError, one_line

_UNREADABLE = (zipfile.BadZipFile, zlib.error, OSError, ValueError, EOFError, RuntimeError)
# Size expressions and guards are stored as Python, and evaluated.
_SIZE_ATTRIBUTES = {"size", "stride", "storage_offset", "shape", "floor", "ceil", "trunc", "sqrt"}
_SIZE_FUNCTIONS = {"max", "min", "abs", "round", "int", "float", "len"}


def require_intact(path: Path) -> None:
    """PyTorch skips the checksums, so a damaged weight would pass for a changed model."""
    try:
        with zipfile.ZipFile(path) as archive:
            for entry in archive.infolist():
                if entry.CRC:  # writing them can be switched off
                    with archive.open(entry) as content:
                        while content.read(2**24):
                            pass
    except _UNREADABLE as error:
        raise _damaged(path, error) from None


def require_plain_data(path: Path) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            found = next((what for name in archive.namelist() for what in _code_in(archive, name)), None)
    except _UNREADABLE as error:
        raise _damaged(path, error) from None
    if found:
        raise UsageError(
            f"{path} holds {found}, so loading it could run code. If you trust the file, pass "
            "--trust-pickle, or in Python pass torch.export.load(path)."
        )


def _damaged(path: Path, error: Exception) -> UsageError:
    return UsageError(f"{path} is damaged ({one_line(error, 120)}). Export or copy the model again.")


def _code_in(archive: zipfile.ZipFile, name: str) -> Iterator[str]:
    if "/extra/" in name:
        return
    if "/aotinductor/" in name:
        yield "compiled code"
    elif name.endswith(".pt") or "/sample_inputs/" in name:
        if not _only_tensors(archive.read(name)):
            yield f"pickled objects in {name.partition('/')[2] or name}"
    elif name.endswith(".json"):
        yield from _code_in_json(json.loads(archive.read(name)))


def _only_tensors(content: bytes) -> bool:
    try:
        with silenced():
            return not content or torch.load(io.BytesIO(content), "cpu", weights_only=True) is not None
    except Exception:  # on any error here, the real loader goes on to unpickle without limits
        return False


def _code_in_json(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        if value.get("use_pickle"):
            yield "a pickled weight or constant"
        expressions = [value["expr_str"]] if "expr_str" in value else []
        if not all(map(_is_about_sizes, [*expressions, *(value.get("guards_code") or ())])):
            yield "Python code that is more than arithmetic on sizes"
    for child in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _code_in_json(child)


def _is_about_sizes(code: object) -> bool:
    try:
        tree = ast.parse(str(code), mode="eval")
    except SyntaxError:
        return False
    return all(map(_is_harmless, ast.walk(tree)))


def _is_harmless(node: ast.AST) -> bool:
    if isinstance(node, ast.Attribute):
        return node.attr in _SIZE_ATTRIBUTES or node.attr.startswith(("sym_", "_sym_"))
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):  # SymPy's classes are capitalised
        return node.func.id in _SIZE_FUNCTIONS | _SIZE_ATTRIBUTES or node.func.id[0].isupper()
    if isinstance(node, ast.Call):
        return isinstance(node.func, ast.Attribute)
    if isinstance(node, ast.Constant) and isinstance(node.value, str):  # SymPy evaluates text in turn
        return node.value.replace(".", "").replace("-", "").replace("+", "").replace("_", "").isalnum()
    return not isinstance(node, ast.Lambda | ast.comprehension | ast.NamedExpr | ast.JoinedStr)


@contextmanager
def silenced() -> Iterator[None]:
    """The loaders warn of deprecations, and log tracebacks of errors that they then raise."""
    logs = [logging.getLogger(name) for name in private.LOADER_LOGS]
    for log in logs:
        log.addFilter(_drop)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        for log in logs:
            log.removeFilter(_drop)


def _drop(record: logging.LogRecord) -> bool:
    return False
