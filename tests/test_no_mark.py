"""No call leaves a mark on the model, the inputs, the generators or the process."""

import copy
import random
import tempfile
from functools import partial

import numpy as np
import pytest
import torch
from marks import of_behaviour, of_model, of_process
from torch import nn

import stillsame
from stillsame.api.guards import ModelNotRestored
from stillsame.backends.torch.state import fingerprints, snapshot


class Restless(nn.Module):
    """Changes all that it can on every call."""

    def __init__(self, error=None):
        super().__init__()
        self.table = nn.Embedding(8, 8, max_norm=0.5)
        self.norm, self.frozen, self.drop = nn.BatchNorm1d(8), nn.BatchNorm1d(8).eval(), nn.Dropout()
        self.lazy, self.spectral = nn.LazyLinear(8), nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
        self.frozen.requires_grad_(False)
        self.frozen.register_forward_hook(lambda *_: None)
        self.calls, self.seen, self.total, self.array = 0, [], torch.zeros(8), np.zeros(3)
        self.generators = [torch.Generator().manual_seed(1), np.random.default_rng(1), random.Random(1)]
        self.error = error

    def forward(self, x):
        x.add_(
            torch.rand(1, generator=self.generators[0]).item()
            + self.generators[1].random()
            + self.generators[2].random()
        )
        self.calls += 1
        self.seen.append(self.calls)
        self.total += x[0].detach().to(self.total)
        self.array += 1
        self.last = x.detach()
        self.norm.weight.data.mul_(0.9)
        self.norm.bias.data = self.norm.bias.data + 1
        x = (
            self.drop(self.norm(x @ self.table(torch.arange(8, device=x.device))))
            * np.random.rand()
            * random.random()
        )
        if self.error:
            raise self.error
        return self.spectral(self.lazy(self.frozen(x)))


def marks(model, x):
    return {
        **of_model(model, model.total, x),
        **of_process(),
        "plain": (model.calls, list(model.seen), model.array.tolist()),
        "private": (
            model.generators[0].get_state().tolist(),
            model.generators[1].bit_generator.state,
            model.generators[2].getstate(),
        ),
    }


def changed_copy(model):
    other = Restless(model.error)
    other.norm.eps = 0.1
    return other


CALLS = {
    "compare as a": lambda model, x, other: stillsame.compare(model, other, x),
    "compare as b": lambda model, x, other: stillsame.compare(other, model, x),
    "compare through a function": lambda model, x, other: stillsame.compare(lambda x: model(x), other, x),
    "check": lambda model, x, other: stillsame.check(model, x),
    "check with fresh": lambda model, x, other: stillsame.check(model, x, fresh=Restless),
    "check with itself as fresh": lambda model, x, other: stillsame.check(model, x, fresh=lambda: model),
}


@pytest.fixture(scope="module", autouse=True)
def _imports_done():
    """Importing a library may add warning filters of its own."""
    for name in ("compare as a", "compare through a function", "check with fresh"):
        CALLS[name](Restless(), torch.randn(4, 8), Restless())


@pytest.mark.parametrize("large", [False, True], ids=["small", "watched as a large model"])
@pytest.mark.parametrize("error", [None, RuntimeError("halfway"), KeyboardInterrupt()], ids=repr)
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_everything_is_as_it_was(call, error, large, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    if large:
        monkeypatch.setattr(snapshot, "LARGEST_COPY", 32)
    model, x = Restless(error), torch.randn(4, 8)
    other = changed_copy(model)
    before = marks(model, x)
    if isinstance(error, KeyboardInterrupt):
        with pytest.raises(KeyboardInterrupt):
            call(model, x, other)
    else:
        assert call(model, x, other).verdict == "differs"
    assert marks(model, x) == before
    assert not list(tmp_path.iterdir())


def test_the_marks_would_show():
    model, x = Restless(), torch.randn(4, 8)
    before = marks(model, x)
    with torch.no_grad():
        model(x)
    after = marks(model, x)
    assert [part for part in before if before[part] == after[part]] == ["process"]


def test_a_backward_pass_that_is_pending_still_works():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
    x = torch.randn(4, 8)
    twin = copy.deepcopy(model)
    loss = model(x).square().sum()
    stillsame.check(model, x)
    loss.backward()
    twin(x).square().sum().backward()
    assert torch.equal(model[0].weight.grad, twin[0].weight.grad)


def test_a_scripted_models_state_is_put_back():
    model = torch.jit.script(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)))
    before = copy.deepcopy(model.state_dict())
    assert stillsame.check(model, torch.randn(4, 8), checks=["repeat", "state-dict"]).verdict == "same"
    assert model.training
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())


def test_it_works_inside_inference_mode():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
    with torch.inference_mode():
        assert stillsame.check(model, torch.randn(4, 8)).verdict == "same"
    assert model[1].num_batches_tracked == 0


IDS = torch.randint(12, (4, 6), generator=torch.Generator().manual_seed(0))
quantization = torch.ao.quantization


class Tiny(nn.Module):
    """From token ids to logits, so that every public call takes it."""

    def __init__(self, *middle):
        super().__init__()
        self.embed, self.body = nn.Embedding(12, 32), nn.Sequential(*middle, nn.Linear(32, 32), nn.ReLU())
        self.head = nn.Linear(32, 12)

    def forward(self, ids):
        return self.head(self.body(self.embed(ids)))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(32, 32, batch_first=True)

    def forward(self, x):
        return self.lstm(x)[0]


class Pointwise(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(32, 32, 1)

    def forward(self, x):
        return self.conv(x.transpose(1, 2)).transpose(1, 2)


def observed(prepare, qconfig):
    model = Tiny(Pointwise())
    model.body = quantization.QuantWrapper(model.body)
    model.body.qconfig = qconfig(torch.backends.quantized.engine)
    model = prepare(model)
    model(IDS)
    return model


def static():
    return quantization.convert(observed(quantization.prepare, quantization.get_default_qconfig).eval())


def parametrised():
    norms = nn.utils.parametrizations
    return Tiny(norms.weight_norm(nn.Linear(32, 32)), norms.spectral_norm(nn.Linear(32, 32)))


def tied():
    model = Tiny().eval()
    model.head.weight = model.embed.weight
    return model


def with_adapter():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["head"], init_lora_weights=False)
    return peft.get_peft_model(Tiny(), config).eval()


def with_torchao():
    torchao, model = pytest.importorskip("torchao.quantization"), Tiny().eval()
    torchao.quantize_(model, torchao.Int8WeightOnlyConfig())
    return model


class Slots:
    __slots__ = ("calls", "scale")


class Apart(nn.Module):
    """Saves and loads a tensor that is none of its attributes."""

    def __init__(self, where):
        super().__init__()
        self.slots, scale = Slots(), torch.rand(32)
        self.slots.calls, self.slots.scale = 0, scale if where == "slots" else None
        self.hidden = None if where == "slots" else lambda: scale

    def get_extra_state(self):
        return self.hidden() if self.hidden else self.slots.scale

    def set_extra_state(self, state):
        self.get_extra_state().copy_(state)

    def forward(self, x):
        return x * self.get_extra_state().to(x)


KINDS = {
    "static": static,
    "dynamic": lambda: quantization.quantize_dynamic(Tiny(Recurrent()).eval()),
    "QAT": lambda: observed(quantization.prepare_qat, quantization.get_default_qat_qconfig),
    "parametrised": parametrised,
    "lazy": lambda: Tiny(nn.LazyLinear(32)).eval(),
    "tied": tied,
    "PEFT": with_adapter,
    "torchao": with_torchao,
    "state in slots": lambda: Tiny(Apart("slots")).eval(),
    "state in a closure": lambda: Tiny(Apart("closure")).eval(),
}


TRUE_FINDINGS = {
    "static": {"pickle"},  # torch cannot unpickle its quantised convolutions
    "dynamic": {"batch"},  # the rows of a batch share one scale
    "QAT": {"batch"},  # likewise, as long as the observers are on
    "state in a closure": {"deepcopy"},
}


def greedy(model, ids):
    for _ in range(4):
        ids = [*ids, int(model(torch.tensor([ids]))[0, -1].argmax())]
    return ids


def empty_block(model):
    with stillsame.unchanged(model, IDS) as guard:
        pass
    return guard.report


PUBLIC_CALLS = {
    "check": lambda model, other, path: stillsame.check(model, IDS),
    "compare": lambda model, other, path: stillsame.compare(model, other(), IDS, gradients=True),
    "unchanged": lambda model, other, path: empty_block(model),
    "record": lambda model, other, path: stillsame.record(model, IDS, path / "a.trace"),
    "summary": lambda model, other, path: stillsame.summary(model, IDS),
    "check_generation": lambda model, other, path: stillsame.check_generation(
        model, [1, 2], generate=partial(greedy, model), temperature=0, samples=32
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("call", PUBLIC_CALLS)
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_model_under_every_call(kind, call, tmp_path):
    torch.manual_seed(0)
    model = KINDS[kind]()
    before = of_behaviour(model, IDS)
    report = PUBLIC_CALLS[call](model, KINDS[kind], tmp_path)
    assert of_behaviour(model, IDS) == before
    if call == "check":
        assert {finding.check for finding in report.findings} <= TRUE_FINDINGS.get(kind, set()), report
    elif call == "compare":
        assert report.verdict == "differs"


@pytest.mark.parametrize("where", ["slots", "closure"])
def test_state_that_is_kept_apart_is_still_loaded_and_judged(where):
    class Forgetful(Apart):
        def set_extra_state(self, state):
            pass

    for kind, verdict in ((Apart, "same"), (Forgetful, "differs")):
        build = lambda kind=kind: Tiny(kind(where)).eval()  # noqa: E731
        for fresh in (build, None):
            assert stillsame.check(build(), IDS, fresh=fresh, checks="state-dict").verdict == verdict


@pytest.mark.parametrize("large", [False, True], ids=["read whole", "sampled"])
@pytest.mark.parametrize("call", sorted(set(PUBLIC_CALLS) - {"unchanged", "summary"}))
def test_a_change_that_was_not_undone_is_named(call, large, monkeypatch, tmp_path):
    def shift(module, args):
        module.weight.data += 1

    model = Tiny().eval()
    model.head.register_forward_pre_hook(shift)
    if large:
        monkeypatch.setattr(fingerprints, "LARGEST_READ_WHOLE", 0)
        monkeypatch.setattr(fingerprints, "_LINES", 1)
    monkeypatch.setattr(snapshot.KeptValues, "restore", lambda self: False)
    with pytest.raises(ModelNotRestored, match=r"Changed: .*head\.weight \(values\)"):
        PUBLIC_CALLS[call](model, Tiny, tmp_path)


def test_so_are_a_mode_and_a_setting_even_if_the_call_raises(monkeypatch):
    def reset(model):
        model.head.train().in_features = 0
        raise KeyError

    with pytest.raises(stillsame.UsageError, match="reset"):
        stillsame.check(Tiny().eval(), IDS, reset=reset)
    monkeypatch.setattr(snapshot.Snapshot, "restore", lambda self: False)
    with pytest.raises(ModelNotRestored, match=r"head \(mode\).*head\.in_features \(value\)"):
        stillsame.check(Tiny().eval(), IDS, reset=reset)


def test_a_state_dict_hook_neither_leaves_a_mark_nor_counts_as_one():
    def stamp(module, state, prefix, metadata):
        module.saves += 1
        state["stamp"] = ticks.add_(torch.rand(1))

    model, ticks = Tiny().eval(), torch.zeros(1)
    model.saves = 0
    model.register_state_dict_post_hook(stamp)
    before = of_process()
    assert stillsame.compare(model, model, IDS)
    assert (model.saves, of_process()) == (0, before)


class Graph:
    """Data that can be called, as in torch_geometric."""

    def __init__(self, x):
        self.x, self.seen = x, set()

    def __call__(self):
        return self.x


class OnGraphs(nn.Linear):
    def forward(self, graph):
        graph.seen.add(len(graph.seen))
        graph.x = super().forward(graph().mul_(len(graph.seen) + 1))
        return graph.x


def test_a_callable_input_is_copied_cast_and_moved():
    model, x = OnGraphs(4, 4).eval(), torch.randn(5, 4)
    graph, other = Graph(x.clone()), copy.deepcopy(model)
    assert stillsame.check(model, graph).verdict == "same"
    assert stillsame.compare(model, other.double(), graph).verdict == "same"
    other.bias.data += 0.1
    assert stillsame.compare(model, other, graph).findings[0].where == "bias"
    assert torch.equal(graph.x, x) and not graph.seen


def test_functions_classes_and_modules_are_passed_as_they_are():
    def model(x, *code):
        seen.add(tuple(map(id, code)))
        return code[0](x)

    seen, code = set(), (nn.BatchNorm1d(4), torch.relu, np.tanh, Graph, lambda: 0, torch.ops.aten.add)
    before = of_model(code[0])
    assert stillsame.compare(model, model, (torch.randn(5, 4), *code))
    assert seen == {tuple(map(id, code))}
    assert of_model(code[0]) == before


GENERATORS = {
    "torch": (lambda: torch.Generator().manual_seed(1), lambda g: torch.rand((), generator=g).item()),
    "NumPy": (lambda: np.random.default_rng(1), lambda g: g.random()),
    "RandomState": (lambda: np.random.RandomState(1), lambda g: g.rand()),
    "Python": (lambda: random.Random(1), lambda g: g.random()),
}


@pytest.mark.parametrize(("make", "draw"), GENERATORS.values(), ids=GENERATORS)
def test_a_generator_among_the_inputs_gives_each_run_the_same_draws(make, draw):
    class Noisy(nn.Linear):
        def forward(self, x, generator):
            return super().forward(x) + draw(generator)

    model, inputs = Noisy(4, 4).eval(), {"x": torch.randn(5, 4), "generator": make()}
    assert stillsame.compare(model, copy.deepcopy(model), inputs).verdict == "same"
    assert (report := stillsame.check(model, inputs)).verdict == "same", report
    assert not stillsame.compare(
        model, lambda x, generator: (draw(generator), model(x, generator))[1], inputs
    )
    stillsame.summary(model, inputs)
    assert draw(inputs["generator"]) == draw(make())


@pytest.mark.parametrize("call", [stillsame.check, stillsame.summary, partial(stillsame.compare, sum)])
@pytest.mark.parametrize("make", [iter, lambda rows: (row for row in rows)], ids=["iterator", "generator"])
def test_an_iterator_among_the_inputs_is_refused_and_not_used_up(make, call):
    class Stacking(nn.Linear):
        def forward(self, rows):
            return super().forward(torch.stack(list(rows)))

    rows = list(torch.randn(3, 4))
    given = make(rows)
    with pytest.raises(stillsame.UsageError, match="is an iterator"):
        call(Stacking(4, 4), given)
    assert len(list(given)) == 3
    assert call(Stacking(4, 4), rows) is not None


def test_unchanged_verifies_its_own_runs(monkeypatch):
    model = Tiny().eval()
    monkeypatch.setattr(snapshot.Snapshot, "restore", lambda self: False)
    with pytest.raises(ModelNotRestored, match=r"head \(mode\)"):
        stillsame.unchanged(model, IDS, reset=lambda model: model.head.train()).__enter__()
