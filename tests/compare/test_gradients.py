"""Models that agree going forward, and train differently."""

import copy

import pytest
import torch
import torch.nn.functional as F
from nets import (
    Apply,
    Block,
    Decoder,
    convnet,
    decoders,
    gist,
    images,
    mlp,
    mlps,
    only_finding,
    reason,
    rows,
    statuses,
    tokens,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import stillsame


def compare(a, b, inputs, **options):
    report = stillsame.compare(a, b, inputs, gradients=True, **options)
    assert statuses(report)["outputs"] in ("identical", "rounding"), report
    return report


class Swish(nn.Module):
    def __init__(self, slip):
        super().__init__()

        class Function(torch.autograd.Function):
            @staticmethod
            def forward(context, x):
                context.save_for_backward(x)
                return x * x.sigmoid()

            @staticmethod
            def backward(context, gradient):
                (x,) = context.saved_tensors
                return gradient * x.sigmoid() * (1 + slip * x * (1 - x.sigmoid()))

        self.swish = [Function]

    def forward(self, x):
        return self.swish[0].apply(x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_custom_backward(dtype):
    def with_slip(slip):
        a, b = decoders()
        a.blocks[1].mlp[1], b.blocks[1].mlp[1] = nn.SiLU(), Swish(slip)
        return compare(a.to(dtype), b.to(dtype), tokens())

    assert statuses(with_slip(1)) == {"outputs": "rounding", "gradients": "rounding"}
    assert gist(with_slip(1.001)) == ("gradient", "blocks.1.mlp.1", True)


def test_two_faults_come_in_backward_order():
    a, b = mlps(
        nn.Sequential(nn.SiLU(), nn.Identity()), nn.Sequential(Swish(0), Apply(lambda x: 2 * x.detach() - x))
    )
    assert [f.where for f in compare(a, b, rows()).findings] == ["1.1", "1.0"]


def test_a_stray_detach_in_a_layer_and_between_layers():
    assert gist(compare(*mlps(nn.Identity(), Apply(torch.detach)), rows())) == ("gradient-missing", "1", True)

    class Cut(Block):
        def forward(self, x):
            x = x + self.attn(self.norm1(x))
            return x + self.mlp(self.norm2(x).detach())

    a, b = decoders()
    b.blocks[1].__class__ = Cut
    report = compare(a, b, tokens())
    assert gist(report) == ("gradient-missing", "blocks.1", True)
    assert "blocks.1.norm2" in report.findings[0].message


def test_a_parameter_that_gets_a_gradient_on_one_side_only():
    class Stuck(nn.Linear):
        def forward(self, x):
            return F.linear(x, self.weight, self.bias.data)

    a, b = decoders()
    b.blocks[0].attn.v.__class__ = Stuck
    assert gist(compare(a, b, tokens())) == ("gradient-missing", "blocks.0.attn.v.bias", True)
    a, b = decoders()
    b.norm.weight.requires_grad_(False)
    assert gist(compare(a, b, tokens()))[:2] == ("gradient-missing", "norm.weight")


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_that_redraws_its_dropout(reentrant):
    def checkpointed(preserve):
        class Checkpointed(Block):
            def forward(self, x):
                return checkpoint(super().forward, x, use_reentrant=reentrant, preserve_rng_state=preserve)

        a, b = (model.train() for model in decoders())
        b.blocks[1].__class__ = Checkpointed
        return compare(a, b, tokens())

    assert checkpointed(preserve=True).verdict == "same"
    assert gist(checkpointed(preserve=False)) == ("checkpoint-redraws", "blocks.1.mlp.2", True)


def test_a_gradient_that_is_zero_in_theory_is_no_alarm():
    a = convnet().train()
    b = copy.deepcopy(a).to(memory_format=torch.channels_last)
    b[2] = nn.ReLU(inplace=True)
    assert compare(a, b, images()).verdict == "same"


def test_tied_weights_do_not_draw_the_blame():
    a, b = decoders()
    for model, activation in ((a, nn.SiLU()), (b, Swish(0))):
        model.head.weight, model.blocks[0].mlp[1] = model.embed.weight, activation
    assert only_finding(compare(a, b, tokens())).where == "blocks.0.mlp.1"


class Transposed(nn.Module):
    def __init__(self, model, scale=1, detach=False):
        super().__init__()
        self.scale, self.detach = scale, detach
        self.first, self.last = (nn.Parameter(scale * torch.cat([m.weight.T, m.bias[None]])) for m in model)

    def forward(self, x):
        for packed in (self.first, self.last):
            x = (x @ packed[:-1] + (packed[-1].detach() if self.detach else packed[-1])) / self.scale
        return x


def test_parameters_with_other_names_and_layouts_are_matched_by_value():
    model = mlp()
    assert compare(model, Transposed(model), rows()).verdict == "same"
    assert compare(model, Transposed(model, detach=True), rows()).verdict == "differs"
    report = compare(model, Transposed(model, scale=2), rows())
    assert report.verdict == "inconclusive"
    assert "neither by name nor by value" in reason(report, "gradients")


def test_eager_and_fused_attention_with_padding_and_checkpointing():
    transformers = pytest.importorskip("transformers")

    def llama(attention):
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
        config = transformers.LlamaConfig(
            vocab_size=50, use_cache=False, attn_implementation=attention, **sizes
        )
        return transformers.LlamaForCausalLM(config).train()

    a, b = llama("eager"), llama("sdpa")
    b.activation_checkpointing_enable()
    mask = (torch.arange(10) >= torch.tensor([[0], [3], [5]])).long()
    assert statuses(compare(a, b, {"input_ids": tokens(), "attention_mask": mask}))["gradients"] == "rounding"


def test_it_leaves_no_mark():
    a, b = mlps(nn.SiLU(), Swish(0))
    x = rows()
    a(x).sum().backward()
    kept = a[0].weight.grad
    with stillsame.unchanged(a, x), stillsame.unchanged(b, x):
        assert compare(a, b, x).verdict == "differs"
    assert (a[0].weight.grad is kept, b[0].weight.grad, x.requires_grad) == (True, None, False)


def test_nothing_to_differentiate_is_not_the_same():
    model = Decoder(depth=1).requires_grad_(False)
    assert compare(model, copy.deepcopy(model), tokens()).verdict == "inconclusive"


def test_unchanged_sees_a_setting_that_only_alters_gradients():
    class Scaled(nn.Module):
        factor = 1.0

        def forward(self, x):
            return x.detach() + self.factor * (x - x.detach())

    model = mlp(Scaled())
    model[1].factor = 1.0
    with pytest.raises(stillsame.Changed) as raised, stillsame.unchanged(model, rows()):
        model[1].factor = -1.0
    assert only_finding(raised.value.report).where == "1.factor"


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_reentrant_checkpoint_on_the_first_layer_gets_no_gradient():
    def checkpointed(reentrant):
        class Stem(nn.Linear):
            def forward(self, x):
                return checkpoint(super().forward, x, use_reentrant=reentrant)

        a = mlp()
        b = copy.deepcopy(a)
        b[0].__class__ = Stem
        return compare(a, b, rows())

    assert checkpointed(reentrant=False).verdict == "same"
    assert gist(checkpointed(reentrant=True)) == ("gradient-missing", "0.bias", True)


def test_a_recurrent_layer_on_float_inputs():
    def stepwise(between):
        class Stepwise(nn.GRU):
            def forward(self, x):
                states = [torch.zeros(1, x.shape[1], 4)]
                for step in x:
                    states.append(super().forward(step[None], between(states[-1]))[1])
                return torch.cat(states[1:]), states[-1]

        a = nn.Sequential(nn.GRU(8, 4))
        b = copy.deepcopy(a)
        b[0].__class__ = Stepwise
        return compare(a, b, torch.randn(6, 3, 8))

    assert stepwise(torch.clone).verdict == "same"
    assert gist(stepwise(torch.detach)) == ("gradient", "0", True)


def test_weights_that_are_tied_on_one_side_alone():
    a, b = decoders()
    a.head.weight, b.head.weight = a.embed.weight, nn.Parameter(b.embed.weight.detach().clone())
    assert (
        gist(compare(a, b, tokens()))[:2]
        == gist(compare(b, a, tokens()))[:2]
        == ("tie-changed", "head.weight")
    )
