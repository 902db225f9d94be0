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


ALIKE = """
import pytest, torch

def snapshot(take, factor, **options):
    take(lambda x: x * factor, torch.ones(2), **options)

@pytest.mark.parametrize("text", ["a::b", "a.b"])
def test_ids(model_snapshot, text): snapshot(model_snapshot, len(text))

def test_x(model_snapshot): snapshot(model_snapshot, 5)
def test_X(model_snapshot): snapshot(model_snapshot, 6)

class TestNet:
    def test(self, model_snapshot): snapshot(model_snapshot, 7)
class TestNET:
    def test(self, model_snapshot): snapshot(model_snapshot, 8)

def test_names(model_snapshot):
    for factor, name in enumerate(["a", "A", "b.c", "b::c"]):
        snapshot(model_snapshot, factor, name=name)
"""


def test_ids_that_are_nearly_alike_get_snapshots_of_their_own(run, pytester):
    for alone in ("test_ids[a.b]", "test_X", "TestNET::test"):
        run(ALIKE, "--stillsame-update", f"test_models.py::{alone}").assert_outcomes(passed=1)
    run(ALIKE).assert_outcomes(passed=3, failed=4)
    run(ALIKE, "--stillsame-update").assert_outcomes(passed=7)
    assert len({name.lower() for name in traces(pytester)}) == len(traces(pytester)) == 10
    result = run(ALIKE)
    result.assert_outcomes(passed=7)
    result.stdout.no_fnmatch_line("unused*")
    run(ALIKE, "test_models.py::test_ids[a.b]").stdout.no_fnmatch_line("unused*")
    run(ALIKE.replace('"a::b", ', "")).assert_outcomes(passed=6)


def test_a_snapshot_under_a_shared_name_is_still_found_and_never_overwritten(run, pytester):
    run(ALIKE.replace(', "a.b"]', "]"), "--stillsame-update", "-k", "ids")
    before = traces(pytester)
    assert list(before) == ["test_ids[a.b].trace"]
    run(ALIKE, "-k", "ids").assert_outcomes(passed=1, failed=1)
    run(ALIKE, "--stillsame-update", "-k", "ids").assert_outcomes(passed=2)
    assert before.items() < traces(pytester).items()
    run(ALIKE, "-k", "ids").assert_outcomes(passed=2)


def test_a_snapshot_that_is_a_git_lfs_pointer_is_named_as_one(run, pytester):
    (folder := pytester.path / "__traces__" / "test_models").mkdir(parents=True)
    (folder / "test_net.trace").write_text("version https://git-lfs.github.com/spec/v1\n")
    result = run(TEST)
    result.stdout.fnmatch_lines(["*cannot be read*Git LFS pointer*"])
    result.stdout.no_fnmatch_line("*Seed the inputs*")


def test_it_loads_without_the_names_that_pytest_7_added(pytester, monkeypatch):
    pytester.makepyfile(
        pytest_6="import pytest\ndel pytest.StashKey, pytest.Stash, pytest.Config, pytest.Parser",
        test_plain="def test(): pass",
    )
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.runpytest_subprocess("-p", "pytest_6", "-p", "pytest_stillsame").assert_outcomes(passed=1)
