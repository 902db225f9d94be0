"""The public incidents, on the libraries that they happened in."""

from pathlib import Path

import pytest

pytestmark = pytest.mark.legacy

INCIDENTS = Path(__file__).parents[1] / "incidents"
FASTAI, FASTAI2 = INCIDENTS / "fastai_weight_dropout.py:target", INCIDENTS / "fastai2_summary.py:target"
GELU, ROBERTA = INCIDENTS / "gluonnlp_gelu.py:build", INCIDENTS / "gluonnlp_roberta_epsilon.py:build"
DROPOUT = INCIDENTS / "mxnet_dropout_seed.py:build"


def test_fastai_1_0_60_computes_from_flat_weights_that_are_not_saved(command, legacy):
    outcome = command("check", FASTAI, "--python", legacy("fastai-1.0.60"))
    assert outcome.code == 1
    assert outcome.findings[0] == ("detached-weights", "0.rnns.0.module._flat_weights", True)
    assert {outcome.statuses[name] for name in ("state-dict", "device", "dtype")} == {"differs"}


def test_fastai_1_0_61_survives_round_trips_and_moves(command, legacy):
    outcome = command("check", FASTAI, "--python", legacy("fastai-1.0.61"))
    assert outcome.code == 0, outcome.report
    assert {outcome.statuses[name] for name in ("state-dict", "pickle", "dtype", "training")} == {"identical"}
    assert "a move there and back changes nothing" in outcome.out


def test_fastai2_has_its_mismatch_named_and_still_gets_a_summary(command, legacy):
    python = legacy("fastai2-0.0.24")
    assert [finding[:2] for finding in command("check", FASTAI2, "--python", python).findings] == [
        ("dtype-mismatch", "0")
    ]
    summary = command("summary", FASTAI2, "--python", python).report
    assert (summary["parameters"], summary["complete"]) == (137, True)
    assert summary["layers"][0]["outputs"][0]["shape"] == [4, 1]
    assert [flag["kind"] for flag in summary["flags"]] == ["input-dtype"]


@pytest.mark.parametrize(
    ("target", "finding"),
    [(GELU, ("activation-variant", "2", True)), (ROBERTA, ("norm-epsilon", "encoder.layer_norm", True))],
    ids=["gelu", "epsilon"],
)
def test_gluonnlp_0_9_is_compared_with_0_8(command, legacy, target, finding):
    pythons = "--python", legacy("gluonnlp-0.8.3"), "--python", legacy("gluonnlp-0.9.0")
    assert command("compare", target, target, *pythons).findings == [finding]


@pytest.mark.parametrize("version", ["0.8.3", "0.9.0"])
@pytest.mark.parametrize("target", [GELU, ROBERTA], ids=["gelu", "epsilon"])
def test_hybridizing_is_cleared_of_blame(command, legacy, target, version):
    outcome = command("check", target, "--python", legacy(f"gluonnlp-{version}"), "--checks", "compile")
    assert outcome.statuses["compile"] in ("identical", "rounding"), outcome.report


@pytest.mark.parametrize("version", ["0.8.3", "0.9.0"])
def test_gluonnlp_takes_argsort_for_ranks(command, legacy, version):
    outcome = command(
        "check", INCIDENTS / "gluonnlp_top_k.py:target", "--python", legacy(f"gluonnlp-{version}")
    )
    assert [(kind, confirmed) for kind, _, confirmed in outcome.findings] == [("argsort-as-rank", True)]


@pytest.mark.parametrize(
    ("version", "layer", "kinds"),
    [
        ("1.6.0", "LSTM", ["ignores-seed"]),
        ("1.6.0", "GRU", ["ignores-seed"]),
        ("1.6.0", "Dropout", []),
        ("1.9.1", "LSTM", ["dead-dropout"]),
        ("1.9.1", "Dropout", []),
    ],
)
def test_mxnet_dropout(command, legacy, version, layer, kinds):
    outcome = command("check", f"{DROPOUT},kind={layer}", "--python", legacy(f"mxnet-{version}"))
    assert [kind for kind, _, _ in outcome.findings] == kinds, outcome.report
    assert (outcome.code, outcome.statuses["seeding"]) == ((1, "differs") if kinds else (0, "identical"))


def test_mxnet_1_9_1_drops_out_without_its_mkldnn_kernel(command, legacy, monkeypatch):
    monkeypatch.setenv("MXNET_USE_MKLDNN_RNN", "0")
    outcome = command("check", DROPOUT, "--python", legacy("mxnet-1.9.1"), "--checks", "seeding")
    assert outcome.statuses == {"seeding": "identical"}
