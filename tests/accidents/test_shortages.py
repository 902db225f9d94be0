"""Memory or disk that runs out is said to have done so. It is never `same`, and never the model's fault."""

import itertools
import resource
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from accidents.calls import IDS, Net, calls_on, moments
from marks import of_model, of_process
from targets.target_fixtures import write
from torch import nn
from versions import torch_from

import stillsame

pytestmark = pytest.mark.usefixtures("workspace")

TOO_MUCH = 2**58


def exhaust():
    torch.empty(TOO_MUCH, dtype=torch.uint8, device="cpu")


def undecided(report, words):
    """The names of the checks that the shortage ended."""
    assert (report.verdict, report.findings) == ("inconclusive", []), report
    checks = [check for check in report.checks if check.status == "inconclusive"]
    assert all(words in check.reason for check in checks), report
    return [check.name for check in checks]


@pytest.mark.parametrize("name", calls_on(Net()))
def test_memory_runs_out_in_any_one_pass(name, scratch, monkeypatch):
    model = Net()
    call, passes = calls_on(model)[name], itertools.count()
    monkeypatch.setattr(Net, "accident", passes.__next__)
    call()
    Path("model.trace").unlink(missing_ok=True)
    before = of_model(model, IDS), of_process(), sorted(Path().iterdir())
    for moment in moments(next(passes), 4):
        accidents = itertools.chain([int] * moment, [exhaust], itertools.repeat(int))
        monkeypatch.setattr(Net, "accident", lambda accidents=accidents: next(accidents)())
        try:
            report = call()
        except stillsame.Changed as changed:
            report = changed.report
        except stillsame.UsageError as error:
            assert name in ("record", "unchanged") and "Memory ran out" in str(error)
            report = None
        assert report is None or undecided(report, "Memory ran out"), moment
        assert (of_model(model, IDS), of_process(), sorted(Path().iterdir())) == before
        assert not list(scratch.iterdir())


def on_a_gpu():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


def wrapped():
    try:
        exhaust()
    except RuntimeError as error:
        raise ValueError("the encoder failed") from error


@pytest.mark.parametrize(
    "accident", [lambda: bytearray(TOO_MUCH), lambda: np.empty(TOO_MUCH, "uint8"), on_a_gpu, wrapped]
)
def test_each_librarys_way_of_saying_so(accident):
    report = stillsame.compare(nn.Identity(), lambda x: accident(), torch.ones(2))
    assert undecided(report, "Memory ran out") == ["outputs"]


def test_a_models_own_error_about_memory_is_still_a_finding():
    def model(x):
        raise IndexError("the ring buffer is out of memory slots")

    assert stillsame.compare(nn.Identity(), model, torch.ones(2)).findings[0].kind == "raises"


def test_a_change_in_a_batch_that_fits_is_still_found():
    def model(x):
        return x + 1 if len(x) < 3 else exhaust()

    report = stillsame.compare(nn.Identity(), model, torch.ones(2), batches=[torch.ones(3)])
    assert (report.verdict, len(report.findings), report.checks[0].status) == ("differs", 1, "inconclusive")


@pytest.mark.parametrize("step", ["fresh", "save", "load"])
def test_memory_runs_out_in_a_round_trip(step):
    steps = {"fresh": Net, "save": torch.save, "load": lambda path: torch.load(path, weights_only=False)}
    steps[step] = lambda *_: exhaust()
    report = stillsame.check(Net(), IDS, checks="state-dict,checkpoint", **steps)
    assert undecided(report, "Memory ran out") == ["state-dict" if step == "fresh" else "checkpoint"]


def test_memory_runs_out_while_decoding():
    model = nn.Embedding(8, 8).eval()
    report = stillsame.check_generation(model, [1, 2], generate=lambda ids: exhaust(), temperature=0)
    assert undecided(report, "Memory ran out") == ["generation"]


GREEDY = f"""
    import numpy as np

    def build():
        return (lambda x: np.empty({TOO_MUCH}, "uint8")), np.ones(2)

    def at_once():
        bytearray({TOO_MUCH})
"""


def test_the_commands_exit_codes(command, scratch):
    write("greedy.py", GREEDY)
    for arguments, code in {
        "check greedy.py:build": 3,
        f"check greedy.py:build --python {sys.executable}": 3,
        "check greedy.py:at_once": 2,
        "record greedy.py:build -o a.trace": 2,
    }.items():
        outcome = command(*arguments.split(maxsplit=3))
        assert outcome.code == code and "Memory ran out" in outcome.out + outcome.err, outcome
    assert not Path("a.trace").exists()


@contextmanager
def files_of_at_most(size):
    """A write past the limit is cut short and fails, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("size", [0, 3000, 66_000])
def test_the_disk_fills_in_every_round_trip(size, scratch):
    model, x = nn.Linear(128, 128), torch.ones(2, 128)
    checks = ["state-dict", "safetensors", "hdf5", "checkpoint", "pickle", "torchscript"]
    before = of_model(model)
    with files_of_at_most(size):
        report = stillsame.check(model, x, checks=checks, save=torch.save, load=torch.load)
    assert undecided(report, "Disk space ran out") == checks
    assert of_model(model) == before and not list(scratch.iterdir())


@torch_from("2.7", "before, torch.save reports no failed write of a small file")
def test_the_disk_fills_while_training_is_saved(scratch):
    with files_of_at_most(100):
        report = calls_on(Net())["resume"]()
    assert undecided(report, "Disk space ran out") == ["resume"]
    assert not list(scratch.iterdir())


@pytest.mark.parametrize(
    "arguments",
    [
        "record mlp.py:build -o old",
        "compare mlp.py:build mlp.py:build --html old",
        "compare mlp.py:build mlp.py:build,approximate=tanh --json --junit old",
    ],
)
def test_the_disk_fills_and_the_old_file_stays(command, arguments, monkeypatch):
    assert command(*arguments.split()).code in (0, 1)
    before = Path("old").read_bytes(), sorted(Path().iterdir())
    with Path("/dev/null").open("w") as nowhere, monkeypatch.context() as patch, files_of_at_most(400):
        patch.setattr(sys, "stdout", nowhere)  # what pytest captures goes into a file too
        outcome = command(*arguments.split())
    assert outcome.code == 2 and "old could not be written" in outcome.err and "Free some" in outcome.err
    assert (Path("old").read_bytes(), sorted(Path().iterdir())) == before


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_report_that_standard_output_cannot_take_is_no_pass():
    stillsame.record(Net(), IDS, "a.trace")
    with Path("/dev/full").open("w") as full:
        command = [sys.executable, "-m", "stillsame", "diff", "a.trace", "a.trace"]
        result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, check=False)
    assert result.returncode == 2 and "No space left" in result.stderr and "Traceback" not in result.stderr
