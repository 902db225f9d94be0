"""What `compare` says of two state dicts. Each planted change has a sound twin."""

import json

import numpy as np
import pytest
import torch
from torch import nn

import stillsame
from stillsame.core.tensors import LazyTensor

Q, K, V = (f"layers.1.{name}.weight" for name in "qkv")
UP = "layers.1.up.weight"


class Net(nn.Module):
    def __init__(self, depth=3):
        super().__init__()
        self.embed = nn.Embedding(300, 32)
        sizes = {"q": 32, "k": 32, "v": 32, "up": 48}
        self.layers = nn.ModuleList(
            nn.ModuleDict({name: nn.Linear(32, size) for name, size in sizes.items()}) for _ in range(depth)
        )
        self.norm = nn.BatchNorm1d(32)
        self.head = nn.Linear(32, 300, bias=False)
        self.head.weight = self.embed.weight


@pytest.fixture
def state():
    return Net().state_dict()


def found(a, b, **options):
    return [(f.kind, f.where, f.confirmed) for f in stillsame.compare(a, b, **options).findings]


def status(a, b, **options):
    report = stillsame.compare(a, b, **options)
    assert report.verdict == "same", report
    assert [check.name for check in report.checks] == ["weights"]
    assert "Only weights were compared" in report.notes[0]
    return report.checks[0].status


def cast(state, dtype):
    return {key: value.to(dtype) if value.is_floating_point() else value for key, value in state.items()}


def without(state, *keys):
    return {key: value for key, value in state.items() if key not in keys}


def moved(state, by=1e-3):
    tuned = {k: v + by * torch.randn_like(v) if v.is_floating_point() else v for k, v in state.items()}
    return tuned | {"head.weight": tuned["embed.weight"]}


def test_a_copy_is_identical_and_one_bit_is_not(state):
    copy = {key: value.clone() for key, value in state.items()}
    assert status(state, copy) == "identical"
    copy[Q][3, 4] = torch.nextafter(copy[Q][3, 4], torch.tensor(9.0))
    (finding,) = stillsame.compare(state, copy).findings
    assert (finding.kind, finding.where, finding.confirmed) == ("weights-changed", Q, False)
    assert "only 1 row of 32: 3" in finding.message


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn])
def test_a_cast_is_rounding_but_hides_no_change_smaller_than_its_error(state, dtype):
    assert status(state, cast(state, dtype)) == status(cast(state, dtype), state) == "rounding"
    nudged = state | {UP: state[UP] * (1 + torch.finfo(dtype).eps / 8)}
    assert found(state, cast(nudged, dtype)) == [("weights-changed", UP, False)]


def test_two_casts_of_one_checkpoint_are_rounding_and_widening_is_identical(state):
    assert status(cast(state, torch.float16), cast(state, torch.bfloat16)) == "rounding"
    assert status(state, cast(state, torch.float64)) == "identical"


def test_digits_lost_within_one_dtype_are_a_finding(state):
    lossy = state | {Q: state[Q].bfloat16().float()}
    assert found(state, lossy) == found(lossy, state) == [("precision-cast", Q, True)]


def test_integers_in_place_of_floats_are_no_cast(state):
    assert found(state, state | {Q: (state[Q] * 500).to(torch.int8)}) == [("dtype-changed", Q, False)]


@pytest.mark.parametrize(
    "rename",
    [
        "module.{}".format,
        "module._orig_mod.{}".format,
        "model.{}".format,
        lambda key: key.replace("layers.1.", "layers.1._checkpoint_wrapped_module."),
    ],
)
def test_prefixes_are_seen_through_and_said(state, rename):
    wrapped = {rename(key): value for key, value in state.items()}
    assert status(state, wrapped) == status(wrapped, state) == "identical"
    assert "as a wrapper adds" in str(stillsame.compare(state, wrapped))
    assert found(state, wrapped | {rename(Q): state[Q] * 1.5}) == [("weights-changed", Q, False)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_renamed_keys_are_matched_by_value(state, dtype):
    renamed = {key.replace(".q.", ".query."): value for key, value in cast(state, dtype).items()}
    (finding,) = stillsame.compare(state, renamed).findings
    assert (finding.kind, finding.confirmed, len(finding.evidence["names"])) == ("renamed-keys", True, 6)
    assert finding.evidence["names"][Q] == "layers.1.query.weight"
    assert stillsame.compare(state, renamed, accept="renamed-keys")
    renamed["layers.1.query.weight"] = (state[Q] * 1.01).to(dtype)
    kinds = [kind for kind, *_ in found(state, renamed, accept="renamed-keys")]
    assert kinds == ["missing-keys", "unexpected-keys", "renamed-keys"]


def test_missing_and_added_keys(state):
    assert found(state, without(state, Q)) == [("missing-keys", Q, False)]
    assert found(without(state, "norm.bias"), state) == [("unexpected-keys", "norm.bias", False)]


def test_exchanged_tensors_are_named(state):
    (finding,) = stillsame.compare(state, state | {Q: state[K], K: state[Q]}).findings
    assert (finding.kind, finding.evidence["values_of"]) == ("swapped-weights", {Q: K, K: Q})
    bias = "layers.0.q.bias"  # zeros are no copy of the norm's zeros
    assert found(state, state | {bias: torch.zeros(32)}) == [("weights-changed", bias, False)]


def test_a_tied_tensor_may_be_saved_once_but_not_part_from_its_twin(state):
    assert status(state, without(state, "head.weight")) == "identical"
    untied = state | {"head.weight": state["head.weight"].clone()}
    assert "separate copies" in str(stillsame.compare(state, untied))
    (lost,) = stillsame.compare(untied, without(state, "head.weight")).findings
    assert lost.kind == "missing-keys" and "a copy of embed.weight" in lost.message
    untied["head.weight"] += 0.01 * torch.randn(300, 32)
    assert found(state, untied)[0] == ("tie-changed", "head.weight", False)
    assert [kind for kind, *_ in found(state, moved(state))] == ["weights-changed"]


LAYOUTS = {
    "square": (Q, lambda w: w.T, "transposed-weights"),
    "oblong": (UP, lambda w: w.T, "transposed-weights"),
    "reshaped": (UP, lambda w: w.reshape(32, 48), "reshaped-weights"),
    "unsqueezed": (UP, lambda w: w[..., None], "reshaped-weights"),
    "rotary": (Q, lambda w: w.view(2, 2, 8, 32).transpose(1, 2).reshape(32, 32), "permuted-weights"),
    "columns": (UP, lambda w: w.roll(1, 1), "permuted-weights"),
    "both axes": (UP, lambda w: w.flip(0, 1), "permuted-weights"),
    "bias": ("layers.1.up.bias", lambda w: w.flip(0), "permuted-weights"),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(("key", "change", "kind"), LAYOUTS.values(), ids=LAYOUTS)
def test_another_layout_is_proved_on_every_value(state, key, change, kind, dtype):
    assert found(state, cast(state | {key: change(state[key])}, dtype)) == [(kind, key, True)]
    spoilt = state[key].clone()
    spoilt.view(-1)[spoilt.abs().argmin()] += 0.01
    assert not stillsame.compare(state, cast(state | {key: change(spoilt)}, dtype), accept=kind)


def test_accepting_a_rename_does_not_accept_a_transposition(state):
    other = without(state, UP) | {"kernel": state[UP].T}
    assert found(state, other, accept="renamed-keys")[0] == ("transposed-weights", UP, True)


FUSIONS = {
    "joined along axis 0": torch.cat,
    "joined along axis 1": lambda parts: torch.cat(parts, 1),
    "transposed and joined": lambda parts: torch.cat(parts).T,
    "stacked": torch.stack,
    "interleaved": lambda parts: torch.cat([part.view(4, 8, 32) for part in parts], 1).view(96, 32),
}


@pytest.mark.parametrize("how", FUSIONS)
def test_fused_and_split_tensors(state, how):
    def fused(v):
        return without(state, Q, K, V) | {"qkv": FUSIONS[how]([state[Q], state[K], v]).half()}

    (finding,) = stillsame.compare(state, fused(state[V])).findings
    assert (finding.kind, finding.confirmed) == ("fused-weights", True)
    assert how in finding.message and sorted(finding.evidence["parts"]["qkv"]) == [K, Q, V]
    assert how == "interleaved" or finding.evidence["parts"]["qkv"] == [Q, K, V]
    assert found(fused(state[V]), state) == [("split-weights", "qkv", True)]
    spoilt = state[V].clone()
    spoilt[-1, -1] += 0.01
    assert [kind for kind, *_ in found(state, fused(spoilt))] == ["missing-keys", "unexpected-keys"]


def attention(layers=4, bias=torch.randn):
    state = {f"l{n}.{part}.weight": torch.randn(32, 32) for n in range(layers) for part in "qkv"}
    return state | {key.replace("weight", "bias"): bias(32) for key in state}


def fuse(state, join=torch.cat, **planted):
    """`planted` gives the parts of some fused tensors, as in l1_weight="l1.k l1.q l1.v"."""
    fused = {}
    for layer, _, end in (key.split(".") for key in state if ".q." in key):
        parts = planted.get(f"{layer}_{end}", f"{layer}.q {layer}.k {layer}.v").split()
        fused[f"{layer}.qkv.{end}"] = join([state[f"{part}.{end}"] for part in parts])
    return fused


def by_head(parts):
    return torch.cat([part.unflatten(0, (4, 8)) for part in parts], 1).flatten(0, 1)


@pytest.mark.parametrize("join", [torch.cat, by_head])
@pytest.mark.parametrize(
    ("planted", "odd"),
    [
        ({"l0_weight": "l0.k l0.q l0.v"}, ["l0.qkv.weight"]),
        ({f"l{n}_bias": f"l{n}.k l{n}.q l{n}.v" for n in range(4)}, [f"l{n}.qkv.bias" for n in range(4)]),
        ({"l1_weight": "l1.q l1.k l2.v", "l2_weight": "l2.q l2.k l1.v"}, ["l1.qkv.weight", "l2.qkv.weight"]),
    ],
)
def test_accepting_a_fusion_does_not_accept_a_layer_that_is_fused_differently(join, planted, odd):
    state, both = attention(), ["fused-weights", "split-weights"]
    assert stillsame.compare(state, fuse(state, join), accept=both)
    faulty = fuse(state, join, **planted)
    for sides in ((state, faulty), (faulty, state)):
        report = stillsame.compare(*sides, accept=both)
        outlier, rest = report.findings
        assert (report.verdict, outlier.kind) == ("differs", "swapped-weights")
        assert [outlier.where, *outlier.evidence.get("also_at", ())] == odd
        assert f"likewise {7 - len(odd)} more tensors; {len(odd)} more in a different way" in rest.message
    assert stillsame.compare(state, faulty, accept=[*both, "swapped-weights"])


def test_one_layer_that_is_not_interleaved():
    state = attention()
    faulty = fuse(state, by_head) | {"l2.qkv.weight": fuse(state)["l2.qkv.weight"]}
    assert found(state, faulty, accept="fused-weights")[0] == ("swapped-weights", "l2.qkv.weight", False)


def test_equal_tensors_break_no_pattern():
    zeros, first = attention(bias=torch.zeros), attention(1)
    clones = {key.replace("l0", f"l{n}"): value.clone() for n in range(4) for key, value in first.items()}
    for state in (zeros, clones):
        assert stillsame.compare(state, fuse(state), accept="fused-weights")
        renamed = {f"block{9 - int(key[1])}{key[2:]}": value for key, value in state.items()}
        assert bool(stillsame.compare(state, renamed, accept="renamed-keys")) == (state is clones)


@pytest.mark.parametrize("name", ["blk{n}.{part}", "features.{place}", "{part}_2.{next}"])
def test_accepting_a_renaming_does_not_accept_crossed_layers(name):
    state = {f"l{n}.{part}.weight": torch.randn(8, 8) for n in range(12) for part in "qk"}
    names = {
        key: name.format(n=place // 2, next=place // 2 + 1, part=key.split(".")[1] * 2, place=place)
        for place, key in enumerate(state)
    }

    def judged(**crossed):
        pairs = {f"{x.replace('_', '.')}.weight": f"{y}.weight" for x, y in crossed.items()}
        renamed = {new: state[pairs.get(key, key)] for key, new in names.items()}
        return stillsame.compare(state, renamed, accept="renamed-keys")

    assert judged()
    outlier = judged(l1_q="l2.q", l2_q="l1.q").findings[0]
    assert (outlier.kind, outlier.where, outlier.accepted) == ("swapped-weights", names["l1.q.weight"], False)
    assert "a's l2.q.weight, but the other renamed keys suggest l1.q.weight" in outlier.message
    # Numbers alone do not say which of a layer's tensors is which.
    assert bool(judged(l1_q="l1.k", l1_k="l1.q")) == ("place" in name)


def test_numbers_may_change_places_in_a_name():
    state = {f"layers.{n}.norm{m}": torch.randn(8) for n in range(3) for m in (1, 2)}
    renamed = {f"norms_{key[-1]}.{key.split('.')[1]}": value for key, value in state.items()}
    assert stillsame.compare(state, renamed, accept="renamed-keys")


@pytest.mark.parametrize(("dtype", "size"), [(torch.float8_e4m3fn, 3e-4), (torch.float16, 1e-8)])
def test_a_cast_that_underflows_is_a_loss_of_precision(dtype, size):
    tiny = {"w": size * torch.randn(64, 64)}
    lossy = cast(tiny, dtype)
    assert found(tiny, lossy) == found(lossy, tiny) == [("precision-loss", "w", True)]
    zeroed = int((lossy["w"].float() == 0).sum())
    assert f"{zeroed:,} of 4,096 values became zero" in str(stillsame.compare(tiny, lossy))
    assert status(tiny, cast(tiny, torch.bfloat16)) == "rounding"
    ordinary = {"w": 0.02 * torch.randn(64, 64)}
    ordinary["w"][:4] = tiny["w"][:4]
    assert status(ordinary, cast(ordinary, dtype)) == "rounding"


@pytest.mark.parametrize(("size", "kinds"), [(1e-6, ["precision-loss"]), (1e-2, [])])
def test_accepting_names_or_layouts_hides_no_underflow(size, kinds):
    state = {key: size * value for key, value in attention(1).items() if "weight" in key}
    accepted = ["renamed-keys", "fused-weights", "split-weights", "transposed-weights"]
    renamed = {f"{key}_x": value for key, value in state.items()}
    for a, b in ((state, renamed), (state, fuse(state)), (fuse(state), state)):
        findings = stillsame.compare(a, cast(b, torch.float16), accept=accepted).findings
        assert [finding.kind for finding in findings if not finding.accepted] == kinds


def test_accepting_a_larger_table_hides_no_change_in_its_old_rows(state):
    grown = state | {UP: torch.cat([state[UP], torch.randn(2, 32)])}
    assert "first 48 rows are equal" in str(stillsame.compare(state, grown))
    assert stillsame.compare(state, grown, accept="weight-shape")
    grown[UP][0, 0] += 1
    assert found(state, grown, accept="weight-shape")[0] == ("weights-changed", UP, False)


def test_nan_and_infinity(state):
    bad = state | {Q: state[Q].index_fill(0, torch.tensor([2]), torch.nan)}
    report = stillsame.compare(state, bad, tolerance=1.0)
    assert [f.message for f in report.findings] == ["b has NaN in 32 of 1,024 values"]
    json.dumps(report.to_dict(), allow_nan=False)
    assert status(bad, bad) == "identical" and "Both sides have NaN" in str(stillsame.compare(bad, bad))
    assert not stillsame.compare(state, bad | {Q: bad[Q] * 2}, accept="non-finite")
    large = state | {Q: state[Q] * 1e6}
    assert "too large for float16" in stillsame.compare(large, cast(large, torch.float16)).findings[0].message
    assert status(large, cast(large, torch.bfloat16)) == "rounding"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("shape", "rank"), [((48, 32), 4), ((600, 400), 1), ((600, 400), 64)])
def test_a_merged_adapter_is_told_from_a_dense_update(dtype, shape, rank):
    weight = torch.randn(shape).to(dtype)
    update = 0.1 * torch.randn(shape[0], rank) @ torch.randn(rank, shape[1]) / rank**0.5

    def finding(update):
        (only,) = stillsame.compare({"w": weight}, {"w": (weight.float() + update).to(dtype)}).findings
        return only

    assert (finding(update).evidence["ranks"], finding(update).confirmed) == ({"w": rank}, True)
    assert finding(0.1 * torch.randn(shape)).kind == "weights-changed"
    just_above_rounding = max(0.75 * torch.finfo(dtype).eps, 1e-6) * torch.randn(shape)
    assert finding(update + just_above_rounding).kind == "weights-changed"
    if shape[0] > 160:  # rows that the rank is not read from
        update[20:60] += 0.1 * torch.randn(40, shape[1])
        assert finding(update).kind == "weights-changed"


def test_a_fine_tuned_model_gives_a_short_report_and_a_picture():
    state = Net(depth=40).state_dict() | {"<b>x</b>": torch.ones(3)}
    report = stillsame.compare(state, moved(state))
    (finding,) = report.findings
    assert len(str(report).splitlines()) < 12 and len(finding.evidence["gaps"]) == len(state) - 1
    page = report.to_html()
    assert page.count("<rect ") == len(state) and "layers.*.q.weight" in page
    assert "<b>x</b>" not in page and "&lt;b&gt;x" in page


def test_accept_must_cover_each_tensor_that_moved(state):
    tuned = state | {key: value for key, value in moved(state).items() if key.startswith("layers.2.")}
    assert stillsame.compare(state, tuned, accept="weights-changed:layers.2.*")
    assert not stillsame.compare(state, tuned | {Q: state[Q] * 1.0001}, accept="weights-changed:layers.2.*")


def test_a_tolerance_covers_no_row_that_is_far_off(state):
    tuned = state | {UP: state[UP] * 1.001}
    assert status(state, tuned, tolerance=0.01) == "rounding"
    assert found(state, tuned, tolerance=1e-4) == [("weights-changed", UP, False)]
    tuned[UP][7] *= 1.03
    assert found(state, tuned, tolerance=0.01) == [("weights-changed", UP, False)]


def test_what_was_not_compared_is_never_same(state):
    with torch.device("meta"):
        hollow = Net()
    assert stillsame.compare(state, hollow).verdict == "inconclusive"
    unrelated = stillsame.compare(state, {"x": torch.randn(5)}, accept=["missing-keys", "unexpected-keys"])
    assert unrelated.verdict == "inconclusive"


def test_a_live_model_against_its_state_dict_leaves_no_mark():
    model = Net()
    saved = {key: value.numpy().copy() for key, value in model.state_dict().items()}
    generator = torch.get_rng_state()
    assert status(model, saved) == status(saved, nn.DataParallel(model)) == "identical"
    assert torch.equal(generator, torch.get_rng_state()) and model.training
    saved[Q] += np.float32(0.5) * np.eye(32, dtype=np.float32)
    assert found(model, saved) == [("weights-changed", Q, False)]
    with pytest.raises(stillsame.UsageError, match="Leave out inputs"):
        stillsame.compare(model, saved, torch.ones(2))


ODD = {
    "empty": torch.empty(0, 3),
    "scalar": torch.tensor(2.5),
    "bool": torch.tensor([[True, False], [False, False]]),
    "large integer": torch.tensor([2**62, 1]),
    "complex": torch.tensor([[1 + 2j, 3j], [1, 2]]),
    "strided": torch.arange(200_000.0).view(500, 400).T,
    "sparse": torch.eye(4).to_sparse(),
    "tiny": torch.full((4,), 1e-30),
    "mask": torch.tensor([-3e38, -torch.inf, 1.0]),
}


@pytest.mark.parametrize("name", ODD)
def test_odd_tensors(name):
    dense = ODD[name].to_dense().clone(memory_format=torch.contiguous_format)
    assert status({"w": ODD[name]}, {"w": dense}) == "identical"
    if dense.numel():
        dense.view(-1)[-1] = 7 if name != "tiny" else 2e-30
        (finding,) = stillsame.compare({"w": ODD[name]}, {"w": dense}).findings
        assert finding.kind == "weights-changed" and finding.evidence["gaps"]["w"] > 0


def test_the_layers_of_a_nested_dict_are_all_compared():
    tree = {
        "one": {"kernel": torch.randn(3, 3)},
        "two": {"kernel": torch.randn(3, 3)},
        "scale": torch.tensor(2.0),
    }
    assert found(tree, without(tree, "two")) == [("missing-keys", "two.kernel", False)]
    assert found(tree, tree | {"scale": torch.tensor(3.0)}) == [("weights-changed", "scale", False)]


def test_a_buffer_that_the_model_does_not_save_is_compared_if_the_file_has_it():
    model = nn.Linear(4, 4)
    model.register_buffer("positions", torch.arange(4), persistent=False)
    state = model.state_dict()
    assert status(state, model) == status(state | {"positions": torch.arange(4)}, model) == "identical"
    assert found(state | {"positions": torch.arange(1, 5)}, model) == [
        ("weights-changed", "positions", False)
    ]


def test_numbers_in_a_layers_extra_state_are_compared(state):
    a, b = (state | {"norm._extra_state": {"scale": scale}} for scale in (0.5, 0.25))
    assert status(a, a) == "identical"
    assert found(a, b) == [("weights-changed", "norm._extra_state.scale", False)]


def test_thousands_of_experts_are_matched_without_trying_each_pair(monkeypatch):
    reads = []
    monkeypatch.setattr(LazyTensor, "values", lambda t, read=LazyTensor.values: reads.append(t) or read(t))
    experts = {f"{n}.{e}.{part}": torch.randn(4, 6) for n in range(10) for e in range(50) for part in "gu"}
    stacked = torch.stack(list(experts.values())).view(10, 50, 8, 6)
    (finding,) = stillsame.compare(experts, {f"{n}.gu": stacked[n] for n in range(10)}).findings
    assert (finding.kind, finding.evidence["parts"]["0.gu"][:3]) == (
        "fused-weights",
        ["0.0.g", "0.0.u", "0.1.g"],
    )
    assert len(reads) < 3 * len(experts)


def test_two_models_are_compared_by_their_weights_on_request(state):
    a, b = Net(), Net()
    assert not stillsame.compare(a, b, checks="weights")
    b.load_state_dict(a.state_dict())
    assert status(a, b, checks="weights") == status(a, b.state_dict(), checks="weights") == "identical"
    for other, checks in ((b, ["weights", "outputs"]), (state, "outputs")):
        with pytest.raises(stillsame.UsageError, match="Leave out the other checks"):
            stillsame.compare(a, other, checks=checks)
