"""Distributed models on two real processes. One launch of scenarios.py serves all the tests."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from backends.contract import Contract
from filelock import FileLock
from torch import nn
from versions import torch_from

import stillsame
from stillsame.core.pieces import Piece, Spot
from stillsame.core.values import Array
from stillsame.traces.values import added, weight_value

pytestmark = torch_from("2.8", "the scenarios need FSDP2 to train on CPUs")
each_wrapper = pytest.mark.parametrize("wrapper", ["ddp", "fsdp", "tp"])


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "ranks"
    with FileLock(f"{folder}.lock"):  # xdist's workers share the one launch
        if not folder.exists():
            folder.mkdir()
            launch_in(folder)
    return [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(2)]


def launch_in(folder):
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *loopback]
    interface = "lo0" if sys.platform == "darwin" else "lo"
    path = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    with subprocess.Popen(
        [*torchrun, str(Path(__file__).with_name("scenarios.py")), str(folder)],
        env={**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": interface, "PYTHONPATH": path},
        stderr=subprocess.PIPE,
        text=True,
    ) as launch:
        try:
            errors = launch.communicate(timeout=600)[1]
        finally:
            launch.terminate()  # unlike a kill, this lets torchrun end the ranks
    assert launch.returncode == 0, errors


@pytest.fixture
def got(ranks):
    """A scenario's answer, which must be the same on both ranks."""

    def got(name):
        first, second = (answers[name] for answers in ranks)
        assert not (isinstance(first, dict) and "error" in first), first["traceback"]
        assert first == second
        return first

    return got


@pytest.fixture
def raised(ranks):
    def raised(name):
        first, second = (f"{answers[name]['error']}: {answers[name]['message']}" for answers in ranks)
        assert first == second
        return first

    return raised


def statuses(report):
    return {check["name"]: check["status"] for check in report["checks"]}


def only_finding(report):
    (finding,) = report["findings"]
    return finding["kind"], finding["where"], finding["confirmed"], finding["evidence"].get("ranks")


@pytest.mark.parametrize("name", [name for name in dir(Contract) if name.startswith("test_")])
def test_a_sharded_model_keeps_the_contract(got, name):
    outcome, text = got("runner_contract")[name]
    if outcome == "skipped":
        pytest.skip(text)
    assert outcome == "passed", text


@pytest.mark.parametrize(
    "name", ["sound-ddp", "sound-fsdp", "sound-tp", "own_batches", "sharded_output", "hook_averages"]
)
def test_another_order_of_reduction_is_rounding(got, name):
    assert got(name)["verdict"] == "same"
    assert statuses(got(name)).keys() == {"outputs", "gradients"}


def test_the_cast_of_a_mixed_precision_policy_is_rounding(got):
    assert statuses(got("mixed_precision")) == {"outputs": "rounding"}


@each_wrapper
def test_a_weight_that_is_wrong_on_one_rank_is_named_with_that_rank(got, wrapper):
    assert only_finding(got(f"weight_on_one_rank-{wrapper}")) == ("parameter", "up.weight", True, [1])


@each_wrapper
def test_a_wrong_backward_is_placed(got, wrapper):
    assert only_finding(got(f"wrong_backward-{wrapper}")) == ("gradient", "act", True, [0, 1])


def test_a_tiny_change_is_found_with_the_distributed_model_first(got):
    assert only_finding(got("setting")) == ("setting", "norm.eps", True, [0, 1])
    evidence = got("setting")["findings"][0]["evidence"]
    assert (evidence["a"], evidence["b"]) == (1.1e-5, 1e-5)


@pytest.mark.parametrize(
    ("name", "check", "kind", "where"),
    [
        ("missing_all_reduce", "outputs", "missing-reduction", "down"),
        ("mean_for_sum", "outputs", "reduction-scale", "down"),
        ("hook_does_not_reduce", "gradients", "missing-reduction", ""),
        ("ignored_parameter", "gradients", "missing-reduction", "head.weight"),
        ("hook_sums", "gradients", "reduction-scale", ""),
        ("fsdp_sums", "gradients", "reduction-scale", ""),
    ],
)
def test_a_wrong_reduction_is_a_finding(got, name, check, kind, where):
    assert only_finding(got(name)) == (kind, where, True, [0, 1])
    assert statuses(got(name))[check] == "differs"


def test_a_llama_with_tensor_parallelism(got):
    pytest.importorskip("transformers")
    reports = got("llama")
    assert statuses(reports["sound"]) == {"outputs": "rounding", "gradients": "rounding"}
    assert reports["traces"]["verdict"] == "same"
    place = "model.layers.1.mlp.down_proj"
    assert only_finding(reports["faulty"]) == ("missing-reduction", place, True, [0, 1])


@each_wrapper
def test_check_passes_a_sound_model_and_says_what_it_left_out(got, wrapper):
    report = got(f"check_sound-{wrapper}")
    ran = {name for name, status in statuses(report).items() if status != "skipped"}
    assert (report["verdict"], ran) == ("same", {"inputs", "repeat", "replicas", "state-dict"})
    assert all(check["reason"] for check in report["checks"] if check["name"] not in ran)


@each_wrapper
def test_the_round_trip_finds_an_unsaved_buffer(got, wrapper):
    assert only_finding(got(f"unsaved_buffer-{wrapper}"))[:3] == ("unsaved-state", "shift", True)


def test_your_own_checkpoint_that_loses_one_shard(got):
    sound, faulty = got("own_checkpoint_loses_a_shard")
    assert sound["verdict"] == "same"
    assert only_finding(faulty)[:3] == ("not-restored", "down.weight", True)


@pytest.mark.parametrize(
    ("wrapper", "where"), [("ddp", "up.weight"), ("tp", "norm.weight"), ("fsdp", "shift")]
)
def test_replicas_that_drifted_are_named(got, wrapper, where):
    assert only_finding(got(f"drift-{wrapper}")) == ("replica-drift", where, False, [1])


def test_a_buffer_that_ddp_is_about_to_broadcast_is_only_a_note(got):
    report = got("buffer_that_ddp_broadcasts")
    assert report["verdict"] == "same" and "differ in shift" in report["notes"][0]


def test_replicas_does_not_apply_to_a_plain_model():
    (check,) = stillsame.check(linear := nn.Linear(2, 2), linear.weight.detach(), checks="replicas").checks
    assert (check.status, check.reason) == ("skipped", "the model is not distributed")


@each_wrapper
def test_traces_of_one_process_and_of_two_can_be_diffed(ranks, wrapper):
    for sound, spoilt in (answers[f"traces-{wrapper}"] for answers in ranks):
        assert (sound["verdict"], sound["notes"], spoilt["verdict"]) == ("same", [], "differs")
        if wrapper == "ddp":  # rank 0's copy is whole and sound, so it shows in rank 1's outputs alone
            assert "on_rank_1" in spoilt["findings"][0]["message"]
        else:
            assert spoilt["findings"][0]["where"] == "up.weight"


def test_the_sketches_of_strided_pieces_add_up_to_the_whole():
    whole = np.random.default_rng(0).normal(size=(8, 5)).astype(np.float32)
    spots = [Spot((8, 5), (np.array(rows), np.arange(5)), (0, 1)) for rows in ([0, 1, 4, 5], [2, 3, 6, 7])]
    total = added([weight_value(Piece(spot.cut(whole), "float32", spot), whole=False) for spot in spots])
    expected = weight_value(Array(whole, "float32"), whole=False)
    assert (total.shape, total.checksum) == (expected.shape, expected.checksum)
    np.testing.assert_allclose(total.sketch.row, expected.sketch.row)


@each_wrapper
def test_training_goes_on_as_if_nobody_had_looked(got, wrapper):
    assert got(f"no_mark-{wrapper}") is True


def test_a_static_graph_is_left_for_the_first_real_step_to_fix(got):
    assert got("static_graph") == ["inconclusive", "same"]


def test_a_plain_model_needs_no_other_rank(got):
    assert got("plain_model_on_one_rank") == "same"


def test_the_example_runs(got):
    assert got("example") == "ran"


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("two_distributed", "both distributed"),
        ("wrong_arguments", "the model takes x"),
        ("full_trace", "would gather the model"),
        ("plain_fresh", "shard the new instance"),
        ("other_calls", "rank 1 called check"),
    ],
)
def test_a_mistake_in_the_call_is_refused_on_every_rank(raised, name, words):
    assert raised(name).startswith("UsageError") and words in raised(name)


def test_a_rank_that_raises_alone_is_a_finding(got):
    (finding,) = got("raises_and_nobody_waits")["findings"]
    assert (finding["kind"], finding["where"]) == ("raises", "act")
    assert "planted (on rank 1)" in finding["message"]


def test_a_rank_that_leaves_the_other_waiting_ends_both(raised):
    message = raised("raises_while_the_other_waits")
    assert (
        message.startswith("RankFailed: rank 1 raised ZeroDivisionError: planted") and "after 3 s" in message
    )


def test_a_rank_that_never_makes_the_call_is_named(ranks):
    assert ranks[0]["never_calls"]["message"].startswith("rank 1 did not answer within 0.1 s")
