"""What is left when the command is ended from outside."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from targets.target_fixtures import write

pytestmark = [
    pytest.mark.usefixtures("workspace"),
    pytest.mark.skipif(sys.platform != "linux", reason="reads /proc"),
]

# `sum` over a range holds the interpreter's lock and looks at no signal, as a stuck kernel does.
STUCK = """
    import os, subprocess, sys

    def stick():
        helper = subprocess.Popen(["sleep", "300"])
        with open("pids.tmp", "w") as file:
            file.write(f"{os.getpid()} {helper.pid}")
        os.rename("pids.tmp", "pids")
        sum(range(10**11))

    def in_the_reload():
        import mlp
        if os.environ.setdefault("FIRST_PROCESS", str(os.getpid())) != str(os.getpid()):
            stick()
        return mlp.build()
"""


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def eventually(holds, seconds=20):
    deadline = time.monotonic() + seconds
    while not holds() and time.monotonic() < deadline:
        time.sleep(0.05)
    return holds()


def temporary_files():
    return [path for path in Path("tmp").iterdir() if not path.name.startswith("torchinductor")]


@contextmanager
def stuck(*arguments):
    """Gives Python's process, the one that is stuck, and that one's child."""
    write("stuck.py", STUCK)
    Path("tmp").mkdir()
    variables, pids = {**os.environ, "TMPDIR": str(Path("tmp").absolute())}, []
    with subprocess.Popen([sys.executable, *arguments], env=variables) as process:
        try:
            eventually(lambda: Path("pids").exists() or process.poll() is not None, 300)
            pids += map(int, Path("pids").read_text().split())
            yield process, *pids
        finally:
            process.kill()
            for pid in filter(is_running, pids):
                os.kill(pid, signal.SIGKILL)


WORKER = "-m", "stillsame", "check", "stuck.py:stick", "--python", sys.executable
RELOAD = "-m", "stillsame", "check", "stuck.py:in_the_reload", "--checks", "state-dict"
PROGRAM = """
import sys
from stillsame.cli.bisect.programs import output_of
output_of(sys.executable, "-c", "import stuck; stuck.stick()")
"""


def test_sigterm_leaves_no_process_and_no_temporary_file():
    with stuck(*RELOAD) as (process, *started):
        assert temporary_files()
        process.terminate()
        assert process.wait(60) == 143
        assert not temporary_files()
        assert eventually(lambda: not any(map(is_running, started)))


@pytest.mark.parametrize("arguments", [WORKER, ("-c", PROGRAM)], ids=["worker", "bisect's programs"])
def test_sigkill_leaves_no_process(arguments):
    with stuck(*arguments) as (process, *started):
        assert all(map(is_running, started))
        process.kill()
        assert eventually(lambda: not any(map(is_running, started)))


TERMINABLE = """
import multiprocessing, time, stuck
from stillsame.cli import termination
termination.GRACE_SECONDS = 1
with termination.orderly_termination():
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
    child.start()
    child.terminate()
    child.join()
    assert child.exitcode == -15
    time.sleep(1.5)
    stuck.stick()
"""


def test_sigterm_ends_a_command_that_is_itself_stuck_but_not_one_that_ends_its_own_child():
    with stuck("-c", TERMINABLE) as (process, *_):
        time.sleep(0.2)
        process.terminate()
        assert process.wait(20) in (-signal.SIGKILL, -signal.SIGINT)
