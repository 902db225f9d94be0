import copy
import json

import pytest
import torch
from nets import Apply, Decoder, convnet, images, mlp, rows, tokens
from targets.target_fixtures import TINY_MODELS
from test_no_mark import Restless, marks
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._python_dispatch import TorchDispatchMode
from versions import torch_from

import stillsame
from stillsame.backends.torch import nested


def layers(summary):
    return {layer["name"]: layer for layer in summary.to_dict()["layers"]}


def shapes(summary):
    return {name: [form["shape"] for form in layer["outputs"]] for name, layer in layers(summary).items()}


def flags(summary):
    return {flag.kind: flag.where for flag in summary.flags}


def real_shapes(model, *args, **kwargs):
    model, found = copy.deepcopy(model), {}
    for name, module in model.named_modules():

        def keep(_module, _args, result, forms=found.setdefault(name, {})):  # noqa: B008
            forms.update(((path, t.shape), list(t.shape)) for path, t in nested.tensors(result).items())

        module.register_forward_hook(keep)
    model(*args, **kwargs)
    return {name: list(forms.values()) for name, forms in found.items()}


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.embed, self.rnn = nn.Embedding(50, 6), kind(6, 5, num_layers=2, bidirectional=True)
        self.head = nn.Linear(10, 2)

    def forward(self, ids, lengths):
        packed = pack_padded_sequence(self.embed(ids), lengths, batch_first=True, enforce_sorted=False)
        return self.head(pad_packed_sequence(self.rnn(packed)[0], batch_first=True)[0])


class Steered(nn.Module):
    def __init__(self, steer):
        super().__init__()
        self.first, self.steer, self.last = nn.Linear(8, 8), Apply(steer), nn.Linear(8, 2)

    def forward(self, x, *more):
        return self.last(self.steer(self.first(x), *more))


def filled(x):
    out = torch.zeros(len(x), 8)
    out[:, :4] = x[:, :4]
    return out


def forgiving(x):
    try:
        return x[: 1 + int(x.abs().max() > 0)]
    except RuntimeError:
        return x


INFERRED = {
    "decoder": lambda: (Decoder(), (tokens(),)),
    "convolutions in training": lambda: (convnet().train(), (images(),)),
    "cumulative batch norm": lambda: (mlp(nn.BatchNorm1d(8, momentum=None)).train(), (rows(),)),
    "lstm": lambda: (nn.LSTM(8, 4, batch_first=True), (torch.randn(2, 5, 8),)),
    "packed lstm": lambda: (Recurrent(nn.LSTM), (tokens(), torch.tensor([4, 7, 2]))),
    "packed gru": lambda: (Recurrent(nn.GRU), (tokens(), [4, 7, 2])),
    "packed input": lambda: (nn.GRU(8, 4), (pack_padded_sequence(torch.randn(5, 2, 8), [5, 3]),)),
    "stock encoder": lambda: (
        nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval(),
        (torch.randn(2, 5, 8), None, torch.arange(5) > torch.tensor([[4], [2]])),
    ),
    "parametrized": lambda: (
        mlp(nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))).train(),
        (rows(),),
    ),
    "a mask picks rows": lambda: (Steered(lambda x, mask: x[mask]), (rows(), torch.arange(16) % 3 == 0)),
    "a length from item": lambda: (Steered(lambda x, n: x[: n.max().item()]), (rows(), torch.tensor([3, 5]))),
    "a reshape in place": lambda: (Steered(lambda x: x.unsqueeze_(1)), (rows(),)),
    "a tensor filled in": lambda: (Steered(filled), (rows(),)),
}
NEEDING_VALUES = {
    "a branch": lambda x: x[:3] if x.abs().sum() > 0 else x,
    "a mask": lambda x: x[x[:, 0] > 0],
    "numpy": lambda x: torch.from_numpy(x.detach().numpy()[:2]),
    "a tensor filled in": lambda x: x[: 1 + any(filled(x).tolist()[0])],
    "a caught refusal": forgiving,
}


@pytest.mark.parametrize("case", INFERRED.values(), ids=INFERRED)
def test_inferred_shapes_are_the_real_ones(case):
    model, inputs = case()
    summary = stillsame.summary(model, inputs)
    assert (summary.shapes, summary.complete, summary.notes, summary.flags) == ("inferred", True, [], [])
    assert shapes(summary) == real_shapes(model, *inputs)
    assert summary.parameters == sum(p.numel() for p in model.parameters())
    assert json.loads(json.dumps(summary.to_dict(), allow_nan=False)) == summary.to_dict()


@pytest.mark.parametrize("steer", NEEDING_VALUES.values(), ids=NEEDING_VALUES)
def test_a_model_steered_by_values_runs_for_real_and_says_so(steer):
    model, x = Steered(steer), rows()
    summary = stillsame.summary(model, x)
    assert (summary.shapes, summary.complete) == ("real-run", True)
    assert "had to run for real" in summary.notes[0]
    assert "needs real values" in summary.notes[0]
    assert shapes(summary) == real_shapes(model, x)


@pytest.mark.parametrize("architecture", ["GPT2LMHeadModel", "LlamaForCausalLM", "RobertaForMaskedLM"])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_transformers_masks_need_no_real_run(architecture, device):
    transformers = pytest.importorskip("transformers")
    kind = getattr(transformers, architecture)
    config = kind.config_class(**TINY_MODELS[architecture])
    inputs = {
        "input_ids": tokens(),
        "attention_mask": (torch.arange(10) < torch.tensor([[10], [4], [7]])).long(),
    }
    with torch.device(device):
        model = kind(config).eval()
    summary = stillsame.summary(model, inputs)
    assert (summary.shapes, summary.complete) == ("inferred", True), summary.notes
    assert shapes(summary).items() >= real_shapes(kind(config).eval(), **inputs).items()
    assert set(flags(summary)) <= {"unsaved-buffer", "input-device"}


def test_no_operator_computes_with_a_weight_or_copies_it():
    model, touched = convnet(), []
    weights = {p.data_ptr() for p in model.parameters()}

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if not func.is_view and any(
                type(a) in (torch.Tensor, nn.Parameter) and a.data_ptr() in weights for a in args
            ):
                touched.append(func)
            return func(*args, **(kwargs or {}))

    x = images()
    with Spy():
        assert stillsame.summary(model, x).shapes == "inferred"
        assert not touched
        model(x)
    assert touched


def test_without_inputs_the_model_does_not_run():
    summary = stillsame.summary(mlp(Apply(lambda x: pytest.fail("it ran"))))
    assert (summary.shapes, summary.parameters, summary.memory.outputs) == ("not-run", 108, None)
    assert [layer.calls for layer in summary.layers] == [None] * 4
    assert "not run" in str(summary)


@pytest.mark.parametrize("same_object", [True, False])
def test_tied_and_frozen_parameters_are_counted_once(same_object):
    model = Decoder(depth=1)
    untied = sum(p.numel() for p in model.parameters())
    model.head.weight = model.embed.weight if same_object else nn.Parameter(model.embed.weight.data)
    model.norm.requires_grad_(False)
    summary = stillsame.summary(model, tokens())
    assert (summary.parameters, summary.frozen, summary.trainable) == (untied - 800, 32, untied - 832)
    assert summary.memory.parameters == layers(summary)[""]["bytes"] == 4 * summary.parameters
    assert sum(layer.own_parameters for layer in summary.layers) == summary.parameters
    head = layers(summary)["head"]
    assert (head["parameters"], head["own_parameters"], head["tied_to"]) == (850, 50, ["embed.weight"])
    assert "head uses embed.weight" in str(summary)


def test_unsaved_state_is_flagged_but_not_a_second_reference_to_saved_state():
    model = mlp(nn.LSTM(8, 8))
    model.order, model.first_weight = [model[0], model[2]], model[0].weight
    assert flags(stillsame.summary(model)) == {}
    model.register_buffer("table", torch.ones(3), persistent=False)
    model[0].scale, model[0].banks = torch.ones(8), {"a": [torch.ones(2)]}
    model[0].extras = [nn.Linear(2, 2)]
    summary = stillsame.summary(model)
    assert flags(summary) == {
        "unsaved-buffer": ["table"],
        "unsaved-tensor": ["0.scale", "0.banks"],
        "unregistered-module": ["0.extras[0]"],
    }
    assert list(layers(summary)) == ["", "0", "0.extras[0]", "1", "2"]
    assert summary.parameters == sum(p.numel() for p in model.parameters())


def test_a_model_on_two_devices_still_gets_its_shapes():
    model = mlp()
    model[1].to("meta")
    summary = stillsame.summary(model, rows())
    assert flags(summary) == {"mixed-devices": ["1.weight", "1.bias"]}
    assert shapes(summary)[""] == [[16, 4]]
    assert [layer.device for layer in summary.layers] == ["mixed", "cpu", "meta"]


def test_mixed_dtypes_are_flagged():
    model = mlp()
    model[1].half()
    assert flags(stillsame.summary(model)) == {"mixed-dtypes": ["1.weight", "1.bias"]}


@pytest.mark.parametrize(("to", "kind"), [(torch.float64, "input-dtype"), ("meta", "input-device")])
def test_inputs_that_do_not_match_the_weights_are_flagged(to, kind):
    summary = stillsame.summary(convnet(), images().to(to))
    assert flags(summary) == {kind: ["input"]}
    assert shapes(summary) == real_shapes(convnet(), images())


def test_a_real_run_converts_its_inputs_too():
    summary = stillsame.summary(Steered(NEEDING_VALUES["a branch"]), rows().double())
    assert (summary.shapes, shapes(summary)[""], flags(summary)) == (
        "real-run",
        [[3, 2]],
        {"input-dtype": ["x"]},
    )


@pytest.mark.gpu
@pytest.mark.parametrize("steer", [torch.relu, NEEDING_VALUES["a branch"]], ids=["inferred", "real"])
@pytest.mark.parametrize("model_moves", [True, False])
def test_model_and_inputs_on_different_real_devices(steer, model_moves):
    device, model, x = "cuda" if torch.cuda.is_available() else "mps", Steered(steer), rows()
    expected = real_shapes(model, x)
    summary = (
        stillsame.summary(model.to(device), x) if model_moves else stillsame.summary(model, x.to(device))
    )
    assert (shapes(summary), flags(summary)) == (expected, {"input-device": ["x"]})


def test_a_model_too_large_for_memory():
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(2**19, 2**19, bias=False) for _ in range(40)))
    summary = stillsame.summary(model, torch.empty(2**20, 2**19, device="meta"))
    assert (summary.parameters, shapes(summary)["39"]) == (40 * 2**38, [[2**20, 2**19]])
    assert "40.0 TiB of parameters" in str(summary)


def test_a_meta_model_that_needs_values_gives_what_was_found():
    summary = stillsame.summary(Steered(NEEDING_VALUES["a branch"]).to("meta"), rows())
    assert (summary.complete, shapes(summary)["first"], shapes(summary)["last"]) == (False, [[16, 8]], [])
    assert "meta device" in summary.notes[0]


def test_lazy_layers_are_counted_and_left_unbuilt():
    model = nn.Sequential(nn.LazyConv2d(4, 3), nn.LazyBatchNorm2d(), nn.Flatten(), nn.LazyLinear(2))
    assert "not counted" in stillsame.summary(model).notes[0]
    summary = stillsame.summary(model, images())
    assert summary.shapes == "inferred"
    assert all(map(nn.parameter.is_lazy, model.parameters()))
    assert list(model(images()).shape) == shapes(summary)[""][0]
    assert summary.parameters == sum(p.numel() for p in model.parameters())


def test_modules_called_twice_or_never():
    shared = nn.Linear(8, 8)
    model = nn.Sequential(shared, Apply(lambda x: x[:2]), shared)
    model[1].spare = nn.Linear(1, 1)
    summary = stillsame.summary(model, rows())
    assert {name: layer["calls"] for name, layer in layers(summary).items()} == {
        "": 1,
        "0": 2,
        "1": 1,
        "1.spare": 0,
    }
    assert (shapes(summary)["0"], summary.parameters) == ([[16, 8], [2, 8]], 74)
    assert "2 calls" in str(summary)
    assert "not called" in str(summary)


TRACE = pytest.param(
    lambda m: torch.jit.trace(m, images()), marks=torch_from("2.7", "a traced convolution on fake tensors")
)


@pytest.mark.parametrize("convert", [torch.jit.script, TRACE], ids=["script", "trace"])
def test_torchscript_says_what_it_hides(convert):
    model = convert(convnet().train())
    before = copy.deepcopy(model.state_dict())
    summary = stillsame.summary(model, images())
    assert (summary.shapes, shapes(summary)[""], summary.parameters) == ("inferred", [[4, 5]], 305)
    assert (layers(summary)["0"]["type"], layers(summary)["0"]["calls"]) == ("Conv2d", None)
    assert "TorchScript hides" in summary.notes[0]
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())
    assert type(model(images())) is torch.Tensor


@pytest.mark.parametrize(
    "wrap", [lambda m: torch.compile(m, backend="eager"), nn.DataParallel, lambda m: lambda x: m(x)]
)
def test_wrappers_are_seen_through(wrap):
    model = mlp()
    summary = stillsame.summary(wrap(model), rows())
    assert (shapes(summary), summary.parameters) == (real_shapes(mlp(), rows()), 108)


def test_a_model_that_raises_halfway_gives_what_was_found():
    summary = stillsame.summary(mlp(nn.Linear(5, 8)), rows())
    assert (summary.complete, shapes(summary)["0"], shapes(summary)["2"]) == (False, [[16, 8]], [])
    assert "cannot be multiplied" in summary.notes[0]
    assert "not reached" in str(summary)


@pytest.mark.parametrize(
    ("inputs", "options", "told"),
    [
        ({"pixels": images()}, {}, "'pixels'"),
        ((images(), images()), {}, "2 positional arguments"),
        (images()[0], {}, "needs 4 axes"),
        (images(), {"depth": -1}, "depth is -1"),
    ],
)
def test_a_mistaken_call_is_refused(inputs, options, told):
    with pytest.raises(stillsame.UsageError, match=told):
        stillsame.summary(convnet(), inputs, **options)


@pytest.mark.parametrize("error", [None, RuntimeError("halfway"), KeyboardInterrupt()], ids=repr)
@pytest.mark.parametrize("real", [False, True], ids=["inferred", "real"])
def test_nothing_changes_in_training_mode(error, real):
    model, x = Restless(error), torch.randn(4, 8)
    if real:
        model.drop.register_forward_hook(lambda _module, _args, result: result + result.sum().item())
    stillsame.summary(Restless(), x)  # importing a library may add warning filters of its own
    before = marks(model, x)
    if isinstance(error, KeyboardInterrupt):
        with pytest.raises(KeyboardInterrupt):
            stillsame.summary(model, x)
    else:
        summary = stillsame.summary(model, x)
        assert summary.shapes == ("real-run" if real or error else "inferred"), summary.notes
    assert marks(model, x) == before


def test_a_pending_backward_pass_and_inference_mode_are_no_obstacle():
    model = convnet().train()
    loss = model(images()).sum()
    with torch.inference_mode():
        assert stillsame.summary(model, images()).shapes == "inferred"
    loss.backward()
    assert model[0].weight.grad is not None


def test_the_text_folds_identical_blocks_but_not_one_that_differs():
    model = Decoder(depth=12)
    model.blocks[11].attn.q.requires_grad_(False)
    summary = stillsame.summary(model, tokens())
    assert "0..10 (11 x Block)" in str(summary)
    assert "11 (Block)" in str(summary)
    assert list(layers(summary)) == [name for name, _ in model.named_modules()]
    shallow = stillsame.summary(model, tokens(), depth=1)
    assert "Block)" not in str(shallow)
    assert shallow.to_dict() == summary.to_dict()


def test_packed_weights_are_said_to_be_left_out():
    summary = stillsame.summary(torch.ao.quantization.quantize_dynamic(mlp()), rows())
    assert (summary.shapes, shapes(summary)[""]) == ("real-run", [[16, 4]])
    assert "is not counted" in summary.notes[-1]


def test_names_stay_text():
    text = str(stillsame.summary(nn.ModuleDict({"[bold]\x1b[2J": nn.Linear(1, 1)})))
    assert "[bold]\\x1b[2J (Linear)" in text
