"""The pytest plugin, driven as users drive it."""

import sys

import pytest

TEST = """
import os, pytest, torch, stillsame

def build():
    torch.manual_seed(0)
    norm = torch.nn.LayerNorm(4, eps=float(os.environ.get("EPS", 1e-5)))
    return torch.nn.Sequential(torch.nn.Linear(4, 4), norm), torch.randn(int(os.environ.get("ROWS", 3)), 4)

def test_net(model_snapshot):
    model_snapshot(*build())
"""
MORE = """
@pytest.mark.parametrize("text", ["a/b", "A", "a"])
def test_more(model_snapshot, text):
    if os.environ.get("SKIP"):
        pytest.skip()
    model_snapshot(*build())
    model_snapshot(*build(), name="again")
"""


@pytest.fixture
def run(pytester, monkeypatch):
    # Modules that a run imports stay: torch does not survive being imported twice.
    monkeypatch.setattr("_pytest.pytester.SysModulesSnapshot.restore", lambda self: None)

    def run_pytest(source, *arguments, **environment):
        pytester.makepyfile(test_models=source)
        with monkeypatch.context() as patch:
            patch.setattr("sys.dont_write_bytecode", True)
            sys.modules.pop("test_models", None)
            for name, value in environment.items():
                patch.setenv(name, value)
            return pytester.runpytest_inprocess("-p", "no:cacheprovider", *arguments)

    return run_pytest


def traces(pytester):
    return {path.name: path.read_bytes() for path in pytester.path.glob("__traces__/test_models/*")}


@pytest.mark.parametrize(
    "statement", ["assert {}", "report = {}; assert report", "assert {}.verdict == 'same'"]
)
def test_a_failed_assert_shows_the_whole_report(run, statement):
    call = "stillsame.compare(torch.nn.GELU(), torch.nn.ReLU(), torch.randn(9))"
    result = run(f"import stillsame, torch\ndef test(): {statement.format(call)}")
    result.stdout.fnmatch_lines(["*- stillsame -*", "DIFFERS*", "  cause *", "  fix *"])


def test_a_snapshot_is_missing_then_written_then_guards(run, pytester):
    run(TEST).stdout.fnmatch_lines(["*no snapshot*--stillsame-update*"])
    assert traces(pytester) == {}
    run(TEST, "--stillsame-update").stdout.fnmatch_lines(["written: __traces__/test_models/test_net.trace"])
    written = traces(pytester)
    run(TEST).assert_outcomes(passed=1)
    run(TEST, EPS="1e-3").stdout.fnmatch_lines(["DIFFERS*1.eps*", "*1 failed*"])
    run(TEST, ROWS="5").stdout.fnmatch_lines(["*not comparable*", "*Seed the inputs*", "*1 failed*"])
    run(TEST, "--stillsame-update").stdout.no_fnmatch_line("written*")
    assert traces(pytester) == written
    run(TEST, "--stillsame-update", EPS="1e-3").assert_outcomes(passed=1)
    run(TEST, EPS="1e-3").assert_outcomes(passed=1)


def test_unused_snapshots_are_listed_but_not_those_of_tests_left_out(run, pytester):
    run(TEST + MORE, "--stillsame-update").assert_outcomes(passed=4)
    assert len({name.lower() for name in traces(pytester)}) == 7
    for result in (
        run(TEST + MORE, "-k", "net"),
        run(TEST + MORE, SKIP="1"),
        run(TEST + MORE, "test_models.py::test_net"),
    ):
        result.stdout.no_fnmatch_line("unused*")
    assert str(run(TEST).stdout).count("unused, and safe to delete") == 6
    assert len(traces(pytester)) == 7


def test_under_xdist(run, pytester):
    run(
        TEST + MORE + "def test_old(model_snapshot): model_snapshot(*build())",
        "--stillsame-update",
        "-k",
        "old",
    )
    result = run(TEST + MORE, "-n", "2", "--stillsame-update")
    result.assert_outcomes(passed=4)
    assert str(result.stdout).count("written: ") == 7
    assert [line for line in result.outlines if "unused" in line] == [
        "unused, and safe to delete: __traces__/test_models/test_old.trace"
    ]


def test_a_run_that_does_not_use_it_imports_nothing(pytester, monkeypatch):
    pytester.makepyfile(
        """
        import sys
        def test():
            assert "pytest_stillsame" in sys.modules
            assert not {"stillsame", "numpy", "torch"} & set(sys.modules)
        """
    )
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.runpytest_subprocess("-p", "pytest_stillsame").assert_outcomes(passed=1)
