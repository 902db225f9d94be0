"""Keeps exporters and compilers off the terminal, and cuts their errors down to a line."""

from __future__ import annotations

import io
import logging
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout

from stillsame.errors import one_line

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


@contextmanager
def quiet() -> Iterator[None]:
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), _muted():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled)


@contextmanager
def _muted() -> Iterator[None]:
    out, err = io.StringIO(), io.StringIO()
    real = {id(out): sys.stdout, id(err): sys.stderr}
    try:
        with redirect_stdout(out), redirect_stderr(err):
            yield
    finally:
        # A library first imported in here has given its log handlers the muted streams.
        for logger in (logging.root, *logging.root.manager.loggerDict.values()):
            for handler in getattr(logger, "handlers", ()):
                if stream := real.get(id(vars(handler).get("stream"))):
                    handler.setStream(stream)


def reason_of(error: BaseException) -> str:
    """The first paragraph of the first cause. What is wrapped around it is advice on filing a bug."""
    while error.__cause__ is not None:
        error = error.__cause__
    paragraph = _COLOUR.sub("", str(error)).strip().partition("\n\n")[0]
    return f"{type(error).__name__}: {one_line(Exception(paragraph), 200).partition(': ')[2]}".rstrip(": ")
