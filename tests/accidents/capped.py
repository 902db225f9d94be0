"""Runs the commands on standard input with little memory to spare, and prints how each ended."""

import io
import json
import resource
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from stillsame.cli import main

SPARE = 128 * 2**20


def ending(arguments):
    start, said = time.process_time(), io.StringIO()
    with redirect_stdout(said), redirect_stderr(said):
        code = main(arguments)
    return code, said.getvalue(), time.process_time() - start


if __name__ == "__main__":
    first, *rest = json.load(sys.stdin)
    endings = [ending(first)]  # with the imports
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + SPARE, used + SPARE))
    json.dump(endings + list(map(ending, rest)), sys.stdout)
