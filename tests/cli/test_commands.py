import numpy as np
import pytest
import torch
from targets.target_fixtures import save_tokenizer, write

TANH = "mlp.py:build,approximate=tanh"


def test_an_unseeded_model_is_the_same_as_itself(command):
    outcome = command("compare", "mlp.py:build", "mlp.py:build")
    assert (outcome.code, outcome.err) == (0, "")
    assert outcome.out.startswith("SAME")


def test_a_difference_is_placed_and_can_be_accepted(command):
    outcome = command("compare", "mlp.py:build", TANH, "--json")
    finding = outcome.report["findings"][0]
    assert outcome.code == 1
    assert finding["where"].startswith("act")
    accepted = command("compare", "mlp.py:build", TANH, "--accept", f"{finding['kind']}:act*")
    assert accepted.code == 0
    assert "ACCEPTED" in accepted.out


def test_tolerance_sets_the_budget(command):
    assert command("compare", "mlp.py:build", TANH, "--tolerance", "0.01").code == 0
    assert command("compare", "mlp.py:build", TANH, "--tolerance", "1e-9").code == 1


def test_check_runs_the_named_checks(command):
    outcome = command("check", "mlp.py:build", "--checks", "repeat", "--device", "cpu", "--json")
    assert outcome.code == 0
    assert [check["name"] for check in outcome.report["checks"] if check["status"] != "skipped"] == ["repeat"]


def test_the_targets_function_serves_as_fresh(command):
    write(
        "unsaved.py",
        """
        import torch
        class Mix(torch.nn.Linear):
            def __init__(self, persistent):
                super().__init__(4, 4)
                self.register_buffer("basis", torch.randn(4, 4), persistent=persistent)
            def forward(self, x):
                return super().forward(x) @ self.basis
        def build(persistent): return Mix(persistent).eval(), torch.randn(2, 4)
        """,
    )
    assert command("check", "unsaved.py:build,persistent=true").code == 0
    outcome = command("check", "unsaved.py:build,persistent=false", "--json")
    assert (outcome.code, outcome.report["findings"][0]["where"]) == (1, "basis")


def test_each_side_is_reset_in_its_own_way(command):
    write(
        "stateful.py",
        """
        import torch
        class Sum(torch.nn.Module):
            def __init__(self, slot):
                super().__init__()
                self.slot, self.totals = slot, {}
            def forward(self, x):
                self.totals[self.slot] = self.totals.get(self.slot, 0) + x
                return self.totals[self.slot]
        def build(slot):
            return dict(model=Sum(slot), inputs=torch.ones(2), reset=lambda m: m.totals.pop(slot, None))
        """,
    )
    assert command("compare", "stateful.py:build,slot=a", "stateful.py:build,slot=b").code == 0


def test_a_targets_own_checkpoint_code_is_run(command):
    write(
        "own.py",
        "import mlp\ndef build(): return dict(zip(('model', 'inputs'), mlp.build()), "
        "save=lambda model, path: path.touch(), load=lambda path: mlp.build()[0])",
    )
    outcome = command("check", "own.py:build", "--checks", "checkpoint", "--json")
    assert (outcome.code, outcome.report["findings"][0]["kind"]) == (1, "not-restored")


def test_missing_keys_come_first_and_can_be_accepted(command):
    torch.save({"last.bias": torch.ones(2)}, "w.pt")
    target = "mlp.py:build,weights=w.pt"
    outcome = command("compare", "mlp.py:build", target, "--json")
    assert (outcome.code, outcome.report["findings"][0]["kind"]) == (1, "missing-keys")
    assert command("check", target, "--accept", "missing-keys:first.*").code == 1
    assert command("check", target, "--accept", "missing-keys").code == 0


def test_inputs_files(command, save_tiny):
    np.save("x.npy", np.linspace(-2, 2, 8).reshape(2, 4))
    assert command("compare", "mlp.py:bare", TANH, "--inputs", "x.npy", "--inputs", "./x.npy").code == 1
    save_tokenizer(folder := save_tiny())
    write("prompts.txt", "one two three\ntwo\n" * 5)
    assert command("check", folder, "--inputs", "prompts.txt").code == 0


def test_sides_of_different_dtypes(command, save_tiny):
    folder = save_tiny("ViTForImageClassification")
    assert command("compare", folder, f"{folder},dtype=bfloat16").code == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("check absent.py:build", "no file absent.py"),
        ("check mlp.py:bare", "--inputs"),
        ("check mlp.py:build --inputs absent.npy", "absent.npy is not a file"),
        ("check mlp.py:build --inputs names.json", "'y'"),
        ("check mlp.py:build --inputs two.npz", "argument"),
        ("check mlp.py:build --checks repaet", "repeat"),
        ("check mlp.py:build --checks ,", "names no check"),
        ("check mlp.py:build --accept :x", "not an accept rule"),
        ("check mlp.py:build --device gpu", "--device gpu cannot be used"),
        ("check mlp.py:build --device meta", "--device meta cannot be used"),
        ("check mlp.py:build --device cpu --device cuda", "one device"),
        ("check mlp.py:build --jsno", "--json"),
        ("compare mlp.py:build", "Missing argument"),
        ("compare mlp.py:build mlp.py:build --checks repeat", "no check 'repeat'"),
        ("compare mlp.py:build mlp.py:build --tolerance nan", "not a relative gap"),
        ("check mlp.py:build --inputs names.json --inputs two.npz", "only compare"),
    ],
)
def test_a_mistake_gets_two_lines_at_most_and_code_2(command, arguments, message):
    write("names.json", '{"y": [[1, 2, 3, 4]]}')
    np.savez("two.npz", np.ones((2, 4)), np.ones((2, 4)))
    outcome = command(*arguments.split())
    assert (outcome.code, outcome.out) == (2, "")
    assert outcome.err.startswith("error: ")
    assert message in outcome.err
    assert len(outcome.err.splitlines()) <= 2


def test_inputs_of_the_wrong_rank_are_a_mistake(command, save_tiny):
    np.save("flat.npy", np.ones((16, 16)))
    outcome = command("check", save_tiny("ViTForImageClassification"), "--inputs", "flat.npy")
    assert (outcome.code, outcome.out) == (2, "")


@pytest.mark.parametrize("function", ["build", "with_fresh"])
def test_an_error_in_the_users_code_shows_their_frames_alone(command, function):
    write(
        "broken.py",
        """
        import torch, mlp
        def layer(): return torch.nn.Linear(4, -1)
        def build(): return layer()
        def with_fresh(): return dict(model=mlp.bare(), inputs=torch.ones(1, 4), fresh=build)
        """,
    )
    outcome = command("check", f"broken.py:{function}")
    frames = [line for line in outcome.err.splitlines() if line.startswith("  File")]
    assert outcome.code == 2
    assert [frame.rpartition("broken.py")[2] for frame in frames] == [
        '", line 4, in build',
        '", line 3, in layer',
    ]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def build(:", "line 1"),
        ("import absent_library", "No module named 'absent_library'"),
        ("raise SystemExit(0)", "SystemExit"),
        ("import sys\ndef build(): return lambda x: sys.exit(0), 1", "exit"),
    ],
)
def test_code_that_never_gets_to_a_verdict(command, source, message):
    write("broken.py", source)
    outcome = command("compare", "broken.py:build", "broken.py:build")
    assert outcome.code == 2
    assert message in outcome.err


def test_a_fault_of_ours_is_code_4(command, monkeypatch):
    monkeypatch.setattr("stillsame.api.check_target.run_battery", lambda *args, **options: 1 / 0)
    outcome = command("check", "mlp.py:build")
    assert outcome.code == 4
    assert "stillsame itself failed" in outcome.err


def test_names_from_files_stay_text(command):
    torch.save({"[red]x\x1b[2J": torch.ones(1)}, "w.pt")
    assert "[red]x\\x1b[2J" in command("check", "mlp.py:build,weights=w.pt").out
    write("x.json", '{"[red]\\u001b[2J": [1]}')
    assert "[red]\\x1b[2J" in command("check", "mlp.py:build", "--inputs", "x.json").err
