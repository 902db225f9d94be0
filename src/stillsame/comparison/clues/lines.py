"""The few lines in which the source of two layers differs."""

from __future__ import annotations

import ast
import textwrap
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher

from stillsame.core.run import SourceLine
from stillsame.core.state import Definition

# Past this many on a side the code was written anew, and a diff says nothing.
MOST_LINES = 4
_LONGEST = 140

Lines = tuple[list[SourceLine], list[SourceLine]]


def statements(code: Sequence[Definition]) -> list[SourceLine]:
    """One line each, in one spelling, so that comments, docstrings and formatting do not count."""
    found = []
    for file, first, text in code:
        try:
            (function,) = ast.parse(textwrap.dedent(text)).body
        except (SyntaxError, ValueError):  # a lambda in the middle of a statement, or a newer Python
            continue
        for node in _statements_in(function):
            found.append(SourceLine(f"{file}:{first + node.lineno - 1}", _heading(node)))
    return found


def _statements_in(outer: ast.AST) -> Iterator[ast.stmt]:
    for node in ast.iter_child_nodes(outer):
        is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        if isinstance(node, ast.stmt) and not is_docstring:
            yield node
        yield from _statements_in(node)


def _heading(node: ast.stmt) -> str:
    """Of an `if` or a loop, the first line."""
    return ast.unparse(node).partition("\n")[0]


def differing(a: Sequence[SourceLine], b: Sequence[SourceLine]) -> Lines | None:
    """None unless both sides have source, and it differs in a few lines."""
    x, y = ([line.text for line in side] for side in (a, b))
    blocks = [block for block in SequenceMatcher(None, x, y, False).get_opcodes() if block[0] != "equal"]
    ours = [line for _, start, stop, _, _ in blocks for line in a[start:stop]]
    theirs = [line for _, _, _, start, stop in blocks for line in b[start:stop]]
    return (ours, theirs) if a and b and 0 < max(len(ours), len(theirs)) <= MOST_LINES else None


def shown(lines: Lines, names: tuple[str, str]) -> list[list[str]]:
    """As a finding's `example`."""
    return [
        [f"in {name}", f"{line.place}: {textwrap.shorten(line.text, _LONGEST, placeholder=' ...')}"]
        for name, own in zip(names, lines, strict=True)
        for line in own
    ]
