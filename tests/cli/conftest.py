import json
import sys
from dataclasses import dataclass

import pytest
from targets.target_fixtures import save_tiny, workspace  # noqa: F401

from stillsame.cli import main


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def report(self):
        assert self.out, self.err
        return json.loads(self.out)

    @property
    def findings(self):
        return [(f["kind"], f["where"], f["confirmed"]) for f in self.report["findings"]]

    @property
    def statuses(self):
        return {check["name"]: check["status"] for check in self.report["checks"]}


@pytest.fixture
def command(workspace, capfd):  # noqa: F811
    """Runs the command in this process, which saves importing torch again."""

    def run(*arguments):
        # A real command switches these off through the environment, before they are imported.
        if "transformers" in sys.modules:
            sys.modules["transformers"].logging.disable_progress_bar()
        capfd.readouterr()
        code = main(arguments)
        return Outcome(code, *capfd.readouterr())

    return run
