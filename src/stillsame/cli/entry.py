"""Runs a command, and turns every way in which it can end into an exit code."""

from __future__ import annotations

import errno
import gc
import os
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress

import click

from stillsame.cli.bisect import command
from stillsame.cli.commands import commands
from stillsame.cli.termination import orderly_termination
from stillsame.errors import UsageError, one_line, raise_if_out_of_resources
from stillsame.targets.user_code import user_frames
from stillsame.wording import printable
from stillsame.worker.streams import protect_streams

USER_MISTAKE = 2
OUR_FAULT = 4
INTERRUPTED = 130
_SIGNALLED = 128  # plus the signal's number, as a shell reports it

commands.add_command(command.bisect)


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit code. Without `arguments`, runs as the process's own command."""
    if arguments is not None:
        return _run(list(arguments))
    # Importing a framework makes millions of objects that last, and each collection walks them all.
    gc.set_threshold(50_000)
    protect_streams(BrokenPipeError)  # the reader, such as `head`, has had enough
    with orderly_termination() as signals:
        code = _run(sys.argv[1:])
    # What the user's code prints while Python exits must not follow the report.
    os.dup2(2, 1)
    return _SIGNALLED + signals[0] if signals else code


def _run(arguments: list[str]) -> int:
    if not arguments:
        click.echo(commands.get_help(click.Context(commands, info_name="stillsame")), err=True)
        return USER_MISTAKE
    try:
        return _invoke(arguments)
    except click.exceptions.Exit as done:
        return done.exit_code
    except click.UsageError as error:
        path = error.ctx.command_path if error.ctx else "stillsame"
        _say(f"error: {error.format_message()}\nSee '{path} --help'.")
        return USER_MISTAKE
    except UsageError as error:
        _say(f"error: {error}")
        for frame in user_frames(error):
            _say(f'  File "{frame.filename}", line {frame.lineno}, in {frame.name}\n    {frame.line or ""}')
        return USER_MISTAKE
    except SystemExit as error:
        _say(f"error: The model's code called sys.exit({error.code!r}) before the verdict. Remove that call.")
        return USER_MISTAKE
    except KeyboardInterrupt:
        _say("interrupted")
        return INTERRUPTED
    except Exception as error:
        if isinstance(error, OSError) and error.errno == errno.ENAMETOOLONG:
            _say(f"error: A path is too long for this system ({one_line(error, 120)}). Give a shorter one.")
            return USER_MISTAKE
        _say(traceback.format_exc())
        _say(f"error: stillsame itself failed ({one_line(error)}). Please report it with the lines above.")
        return OUR_FAULT


def _invoke(arguments: list[str]) -> int:
    # Not commands.main(): it ends a Ctrl-C or a closed pipe with code 1, which here means `differs`.
    try:
        with commands.make_context("stillsame", arguments) as context:
            return int(commands.invoke(context))
    except Exception as error:
        raise_if_out_of_resources(error)
        raise


def _say(message: str) -> None:
    with suppress(OSError):  # with nowhere to say it, the exit code must still be right
        click.echo("\n".join(printable(line) for line in message.rstrip().split("\n")), err=True)
