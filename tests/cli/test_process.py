"""What only a real process shows: streams, terminals, signals and imports."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import version

import pytest
from targets.target_fixtures import write

pytestmark = pytest.mark.usefixtures("workspace")
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX terminals and signals")

STILLSAME = [sys.executable, "-m", "stillsame"]


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False, **options)


@pytest.mark.parametrize("arguments", ["--help", "compare --help", "--version", "check absent.py:build"])
def test_no_framework_is_loaded_before_a_model_is(arguments):
    result = run(sys.executable, "-X", "importtime", "-m", "stillsame", *arguments.split())
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"torch", "transformers"}


def test_version():
    result = run(*STILLSAME, "--version")
    assert (result.returncode, result.stdout) == (0, f"stillsame {version('stillsame')}\n")


def test_json_is_alone_on_standard_output():
    write(
        "noisy.py",
        """
        import atexit, os, sys, mlp
        print("on import")
        atexit.register(print, "at exit")
        def build():
            os.write(1, b"from compiled code")
            print("past the redirection", file=sys.__stdout__)
            return mlp.build()
        """,
    )
    result = run(*STILLSAME, "check", "noisy.py:build", "--json")
    assert (result.returncode, json.loads(result.stdout)["verdict"]) == (0, "same")
    assert all(text in result.stderr for text in ("on import", "at exit", "compiled code", "past the"))


def test_a_pipe_gets_no_colour_and_libraries_make_no_noise(save_tiny):
    folder = save_tiny()
    result = run(*STILLSAME, "compare", folder, f"{folder},n_layer=3")
    assert (result.returncode, result.stderr) == (1, "")
    assert result.stdout.startswith("DIFFERS")
    assert "\x1b" not in result.stdout


@posix_only
def test_a_closed_pipe_leaves_the_verdict_as_the_exit_code():
    with subprocess.Popen(
        [*STILLSAME, "check", "mlp.py:build"], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


@posix_only
def test_a_terminal_gets_a_progress_bar_on_standard_error():
    write("slow.py", "import time, mlp\ndef build(): time.sleep(0.5); return mlp.build()")
    ours, theirs = os.openpty()
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "100"}
    command = [*STILLSAME, "check", "slow.py:build", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs, env=environment) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # how Linux ends a terminal's stream
            while chunk := os.read(ours, 4096):
                shown += chunk
        os.close(ours)
        assert json.load(process.stdout)["verdict"] == "same"
    assert b"loading slow.py:build" in shown


@posix_only
def test_ctrl_c_is_code_130():
    write("stuck.py", "import time\ndef build(): print('ready', flush=True); time.sleep(100)")
    with subprocess.Popen(
        [*STILLSAME, "check", "stuck.py:build"],
        stderr=subprocess.PIPE,
        text=True,
        # A test run started in the background would pass on its own deafness to Ctrl-C.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert process.stderr.readline() == "ready\n"
        process.send_signal(signal.SIGINT)
        assert (process.stderr.read(), process.wait()) == ("interrupted\n", 130)
