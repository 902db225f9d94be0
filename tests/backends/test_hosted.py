"""An object in a child process: its results come back, and its death is only an error here."""

import ctypes
import os
import signal
from contextlib import closing
from functools import partial

import numpy as np
import pytest

from stillsame.backends.remote.hosted import Crashed, Hosted
from stillsame.errors import OutOfResources, StepFailed, UsageError


class Native:
    def __init__(self, factor):
        self.factor = factor

    def scaled(self, values):
        return {"pid": os.getpid(), "values": (self.factor * values).T, "empty": values[:0]}

    def crash(self):
        ctypes.string_at(1)

    def killed(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def refuse(self, error):
        raise error


@pytest.fixture
def hosted():
    with closing(Hosted("the runtime", partial(Native, 2))) as hosted:
        yield hosted


def test_results_and_errors_come_back(hosted):
    x = np.arange(6.0).reshape(2, 3)
    answer = hosted.call("scaled", x)
    assert answer["pid"] != os.getpid() and np.array_equal(answer["values"], 2 * x.T)
    assert answer["values"].flags.writeable and answer["empty"].shape == (0, 3)
    with pytest.raises(UsageError, match=r"^Give another\.$"):
        hosted.call("refuse", UsageError("Give another."))
    with pytest.raises(StepFailed, match=r"^KeyError: 3$"):
        hosted.call("refuse", KeyError(3))
    assert hosted.call("scaled", x)["pid"] == answer["pid"]
    hosted.close()
    with pytest.raises(ProcessLookupError):
        os.kill(answer["pid"], 0)


def test_after_a_crash_the_next_call_starts_anew(hosted):
    with pytest.raises(Crashed, match="the runtime was ended by SIGSEGV while running"):
        hosted.call("crash")
    assert hosted.call("scaled", np.ones(2))["values"].tolist() == [2, 2]
    with pytest.raises(OutOfResources):
        hosted.call("killed")
