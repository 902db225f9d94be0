"""Ctrl-C, wherever it lands, ends the call and leaves nothing changed or behind."""

import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch
from accidents.calls import IDS, Net, calls_on, moments
from marks import of_model, of_process
from targets.target_fixtures import write

import stillsame
from stillsame.core import lock

pytestmark = pytest.mark.usefixtures("workspace")


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


@contextmanager
def ctrl_c_at(moment):
    """As the function call with this number starts. Gives the counter of calls."""
    calls = itertools.count()

    def profile(frame, event, _):
        if event == "call" and next(calls) == moment:
            ctrl_c()

    sys.setprofile(profile)
    try:
        yield calls
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize(("name", "count"), {"compare": 12, "gradients": 6, "check": 4, "record": 10}.items())
def test_at_any_moment(name, count, scratch):
    model = Net()
    call = calls_on(model)[name]
    call()
    with ctrl_c_at(None) as calls:
        call()
    before = of_model(model, IDS), of_process(), sorted(Path().iterdir())
    trace = b"".join(path.read_bytes() for path in Path().glob("*.trace"))
    for moment in moments(int(0.98 * next(calls)), count):
        with pytest.raises(KeyboardInterrupt) as raised, ctrl_c_at(moment):
            call()
        # The exception is still held, as a notebook holds it, so nothing is put back by collection.
        assert (of_model(model, IDS), of_process(), sorted(Path().iterdir())) == before, raised.traceback
        assert b"".join(path.read_bytes() for path in Path().glob("*.trace")) == trace
        assert not list(scratch.iterdir())


class Log(list):
    def clear(self):
        ctrl_c()
        ctrl_c()
        super().clear()


def test_twice_while_the_model_is_being_put_back():
    model = Net()
    model.log = Log(["first"])
    model.register_forward_hook(lambda module, *_: module.log.append("call"))
    before = of_model(model), of_process()
    with pytest.raises(KeyboardInterrupt):
        stillsame.compare(model, model, IDS)
    assert (of_model(model), of_process(), model.log) == (*before, ["first"])


@pytest.mark.parametrize(
    "instead", [None, RuntimeError("as compiled code does")], ids=["dropped", "replaced"]
)
def test_one_that_the_model_catches_gives_no_verdict(instead):
    def model(x):
        try:
            ctrl_c()
        except KeyboardInterrupt:
            if instead:
                raise instead from None
        return x

    with pytest.raises(KeyboardInterrupt):
        stillsame.compare(model, model, torch.ones(2))


def test_slow_saving_code_is_stopped(scratch):
    def save(model, path):
        path.write_text("half")
        ctrl_c()
        time.sleep(20)
        finished.append(path)

    finished = []
    with pytest.raises(KeyboardInterrupt):
        stillsame.check(Net(), IDS, save=save, load=torch.load, checks="checkpoint")
    assert (finished, list(scratch.iterdir())) == ([], [])


def test_a_handler_of_the_users_still_decides(monkeypatch):
    heard = []
    signal.signal(signal.SIGINT, handler := lambda number, frame: heard.append(number))
    monkeypatch.setattr(Net, "accident", ctrl_c)
    assert stillsame.compare(model := Net(), model, IDS)
    assert heard and signal.getsignal(signal.SIGINT) is handler


def test_a_call_from_another_thread_needs_no_handler():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(stillsame.compare, model := Net(), model, IDS).result()


def test_calls_in_two_threads_take_turns():
    def calls(name):
        def model(x):
            order.append(name)
            time.sleep(0.02)
            return x + torch.rand(2)

        together.wait()
        return stillsame.compare(model, model, torch.ones(2)).verdict

    order, together = [], threading.Barrier(2)
    stillsame.compare(torch.relu, torch.relu, torch.ones(2))
    before = of_process()
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(calls, "ab")) == ["same", "same"]
    assert len(list(itertools.groupby(order))) == 2
    assert of_process() == before


def small_call():
    return stillsame.compare(torch.relu, torch.relu, torch.ones(2)).verdict


def calling(inner):
    """Makes a public call whose model calls `inner` once, and gives what that gave."""

    def model(x):
        if not results:
            results.append(inner())
        return x

    results = []
    assert stillsame.compare(model, model, torch.ones(2))
    return results[0]


def test_a_call_may_make_another_and_a_guarded_block_holds_no_lock():
    assert calling(small_call) == "same"
    with ThreadPoolExecutor(1) as pool, stillsame.unchanged(Net(), IDS):
        assert pool.submit(small_call).result(timeout=30) == "same"


def test_a_call_that_the_running_one_waits_for_is_refused(monkeypatch):
    monkeypatch.setattr(lock, "DEADLOCK_SECONDS", 0.1)
    with ThreadPoolExecutor(1) as pool:
        error = calling(lambda: pool.submit(small_call).exception(timeout=30))
        assert isinstance(error, stillsame.UsageError) and "one call at a time" in str(error)
        assert pool.submit(small_call).result() == "same"


def test_any_other_long_wait_is_announced(monkeypatch, capsys):
    def poll():
        waiting = pool.submit(small_call)
        for _ in range(3000):
            if "is waiting for its call" in capsys.readouterr().err:
                return waiting
            time.sleep(0.01)
        return None

    monkeypatch.setattr(lock, "NOTICE_SECONDS", 0)
    with ThreadPoolExecutor(1) as pool:
        assert calling(poll).result() == "same"


@contextmanager
def call_running_in_another_thread():
    started, done = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(calling, lambda: (started.set(), done.wait(30)))
        started.wait(30)
        try:
            yield
        finally:
            done.set()
        assert running.result() == (None, True)


@pytest.mark.skipif(os.name != "posix", reason="sends a signal to a thread")
def test_ctrl_c_ends_a_wait_for_another_call():
    with call_running_in_another_thread(), pytest.raises(KeyboardInterrupt):
        threading.Timer(0.2, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
        small_call()
    assert small_call() == "same"


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_does_not_wait_for_its_parents_call():
    def forked():
        child = multiprocessing.get_context("fork").Process(target=stillsame.summary, args=[net], daemon=True)
        child.start()
        child.join(20)
        return child.exitcode

    net = Net()
    assert calling(forked) == 0
    with call_running_in_another_thread():
        assert forked() == 0


STUCK = """
    import os, subprocess, sys, time
    import torch

    def save(model, path):
        open(path, "w").close()
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
        print(os.getpid(), child.pid, flush=True)
        time.sleep(60)

    def build():
        return {"model": torch.nn.Linear(2, 2), "inputs": torch.ones(2, 2), "save": save, "load": torch.load}
"""


def is_running(pid):
    with suppress(OSError):
        return "zombie" not in Path(f"/proc/{pid}/status").read_text()
    return False


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_command_takes_its_worker_and_its_files_with_it(scratch):
    write("stuck.py", STUCK)
    options = ["--python", sys.executable, "--checks", "checkpoint", "--junit", "junit.xml"]
    command = [sys.executable, "-m", "stillsame", "check", "stuck.py:build", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        workers = list(map(int, process.stderr.readline().split()))
        assert len(workers) == 2 and all(map(is_running, workers)) and list(scratch.iterdir())
        os.kill(process.pid, signal.SIGINT)
        assert (*process.communicate(timeout=30), process.returncode) == ("", "interrupted\n", 130)
    assert not any(map(is_running, workers))
    assert not list(scratch.iterdir()) and not Path("junit.xml").exists()
