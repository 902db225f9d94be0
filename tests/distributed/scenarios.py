"""Runs under torchrun. Each scenario's answer is written to FOLDER/rank-N.json for test_ranks.py."""

import copy
import inspect
import itertools
import json
import os
import runpy
import sys
import traceback
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from backends import contract, test_torch_contract
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import stillsame
from stillsame.api import sharded
from stillsame.backends.distributed import requests, share_of
from stillsame.backends.registry import runner_for

FOLDER = Path(sys.argv[1])
dist.init_process_group("gloo")
RANK, SIZE = dist.get_rank(), dist.get_world_size()
MESH = init_device_mesh("cpu", (SIZE,))
BATCH = torch.randn(6, 8, generator=torch.Generator().manual_seed(1))
SCENARIOS = {}


class Net(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.norm = nn.LayerNorm(8)
        self.up, self.act, self.down = nn.Linear(8, 24), nn.GELU(), nn.Linear(24, 8, bias=False)
        self.head = nn.Linear(8, 5)  # five rows do not split evenly
        self.register_buffer("shift", torch.linspace(0, 1, 8))
        self.eval()

    def forward(self, x):
        return self.head(x + self.down(self.act(self.up(self.norm(x)))) + self.shift.to(x.dtype))


class Leaky(nn.GELU):
    def forward(self, x):
        return super().forward(x).detach() + (x - x.detach())


def ddp(model, **options):
    return DistributedDataParallel(model, **options)


def fsdp(model, **options):
    for part in (model.up, model.down, model):
        fully_shard(part, mesh=MESH, **options)
    return model


def tp(model, **down):
    return parallelize_module(model, MESH, {"up": ColwiseParallel(), "down": RowwiseParallel(**down)})


WRAPPERS = (ddp, fsdp, tp)


def scenario(function):
    SCENARIOS[function.__name__] = function


def for_each_wrapper(function):
    SCENARIOS.update({f"{function.__name__}-{wrap.__name__}": partial(function, wrap) for wrap in WRAPPERS})


def compared(model, reference=None, inputs=BATCH, **options):
    return stillsame.compare(reference or Net(), model, inputs, gradients=True, **options)


def local(tensor):
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def spoil(tensor):
    if RANK == 1:
        local(tensor).mul_(1.01)


@for_each_wrapper
def sound(wrap):
    return compared(wrap(Net()))


@for_each_wrapper
def weight_on_one_rank(wrap):
    model = wrap(net := Net())
    spoil(net.up.weight)
    return compared(model)


@for_each_wrapper
def wrong_backward(wrap):
    net = Net()
    net.act = Leaky()
    return compared(wrap(net))


@scenario
def setting():
    net = Net()
    net.norm.eps = 1.1e-5
    return stillsame.compare(tp(net), Net(), BATCH)  # the distributed one first


@scenario
def own_batches():
    return compared(ddp(Net()), inputs=BATCH[RANK::SIZE])


@scenario
def mixed_precision():
    model = fsdp(Net(), mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
    return stillsame.compare(Net(), model, BATCH)


@scenario
def sharded_output():
    head = ColwiseParallel(output_layouts=Shard(-1), use_local_output=False)
    return compared(parallelize_module(tp(Net()), MESH, {"head": head}))


@scenario
def missing_all_reduce():
    return compared(tp(Net(), output_layouts=Partial()))


@scenario
def mean_for_sum():
    model = tp(Net())
    model.down.register_forward_hook(lambda module, args, output: output / SIZE)
    return compared(model)


def with_hook(reduce):
    def hook(state, bucket):
        future = torch.futures.Future()
        future.set_result(reduce(bucket.buffer()))
        return future

    model = ddp(Net())
    model.register_comm_hook(None, hook)
    return compared(model)


def summed(tensor):
    dist.all_reduce(tensor)
    return tensor


SCENARIOS["hook_averages"] = partial(with_hook, lambda tensor: summed(tensor) / SIZE)
SCENARIOS["hook_sums"] = partial(with_hook, summed)
SCENARIOS["hook_does_not_reduce"] = partial(with_hook, lambda tensor: tensor)


@scenario
def fsdp_sums():
    model = fsdp(Net())
    for part in (model.up, model.down, model):
        part.set_gradient_divide_factor(1.0)
        part.set_force_sum_reduction_for_comms(True)
    return compared(model)


@scenario
def ignored_parameter():
    net = Net()
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(net, ["head.weight"])
    return compared(ddp(net))


@for_each_wrapper
def check_sound(wrap):
    return stillsame.check(wrap(Net()), BATCH, fresh=lambda: wrap(Net(seed=1)))


@for_each_wrapper
def unsaved_buffer(wrap):
    def build(seed):
        net = Net(seed)
        net.register_buffer("shift", torch.randn(8), persistent=False)
        return wrap(net)

    return stillsame.check(build(0), BATCH, fresh=partial(build, 1), checks="state-dict")


@scenario
def own_checkpoint_loses_a_shard():
    def save(model, path):
        torch.save({key: local(value) for key, value in model.state_dict().items()}, f"{path}-{RANK}")

    def load(path, lost):
        model, saved = fsdp(Net(seed=1)), torch.load(f"{path}-{RANK}")
        for key, value in model.state_dict().items():
            if (key, RANK) != lost:
                local(value).copy_(saved[key])
        return model

    check = partial(stillsame.check, fsdp(Net()), BATCH, checks="checkpoint", save=save)
    return [check(load=partial(load, lost=lost)).to_dict() for lost in (None, ("down.weight", 1))]


def drifted(wrap, path):
    model = wrap(net := Net())
    spoil(net.state_dict()[path])
    return stillsame.check(model, BATCH, checks="replicas,state-dict")


SCENARIOS["drift-ddp"] = partial(drifted, ddp, "up.weight")
SCENARIOS["drift-tp"] = partial(drifted, tp, "norm.weight")
SCENARIOS["drift-fsdp"] = partial(drifted, fsdp, "shift")
SCENARIOS["buffer_that_ddp_broadcasts"] = partial(drifted, ddp, "shift")


@for_each_wrapper
def traces(wrap):
    alone = FOLDER / f"alone-{RANK}.trace"
    stillsame.record(Net(), BATCH, alone)
    model, reports = wrap(net := Net()), []
    for name in ("sound", "spoilt"):
        path = FOLDER / f"{wrap.__name__}-{name}.trace"
        with (
            mock.patch.object(DTensor, "full_tensor", side_effect=AssertionError("gathered")),
            mock.patch.object(requests, "read", side_effect=AssertionError("sent to rank 0")),
        ):
            stillsame.record(model, BATCH, path)
        reports.append(stillsame.diff(alone, path).to_dict())
        spoil(net.up.weight)
    return reports


@for_each_wrapper
def no_mark(wrap):
    """Training goes on bit for bit as it does in a twin that nobody looked at."""
    wrap = partial(ddp, gradient_as_bucket_view=True) if wrap is ddp else wrap
    ends = []
    for look in (True, False):
        model = wrap(Net().train())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
        for step in range(2):
            model(BATCH * (1 if wrap is tp else 1 + RANK)).square().mean().backward()
            if look and step == 0:
                reference, before = Net().train(), torch.get_rng_state()
                assert compared(model, reference) and stillsame.check(model, BATCH)
                assert torch.equal(before, torch.get_rng_state())
            optimizer.step()
            optimizer.zero_grad()
        ends.append([local(parameter).tolist() for parameter in model.parameters()])
    return ends[0] == ends[1]


@scenario
def plain_model_on_one_rank():
    return stillsame.compare(Net(), Net(), BATCH).verdict if RANK == 0 else "same"


@scenario
def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    torch.manual_seed(0)
    reference = LlamaForCausalLM(LlamaConfig(vocab_size=40, num_hidden_layers=2, **sizes)).eval()
    inputs = {"input_ids": torch.randint(40, (2, 5))}

    def parallel(unreduced=None):
        model = copy.deepcopy(reference)
        plan = {
            path: RowwiseParallel(output_layouts=Partial() if path == unreduced else None)
            if path.endswith(("o_proj", "down_proj"))
            else ColwiseParallel()
            for path, _ in model.named_modules()
            if path.endswith("_proj")
        }
        return parallelize_module(model, MESH, plan)

    # Reports name the files, and the two ranks' reports must be equal.
    alone, spread = FOLDER / str(RANK) / "alone.trace", FOLDER / "llama.trace"
    alone.parent.mkdir(exist_ok=True)
    stillsame.record(reference, inputs, alone)
    stillsame.record(parallel(), inputs, spread)
    reports = {
        "sound": compared(parallel(), reference, inputs),
        "faulty": compared(parallel("model.layers.1.mlp.down_proj"), reference, inputs),
        "traces": stillsame.diff(alone, spread),
    }
    return {name: report.to_dict() for name, report in reports.items()}


@scenario
def example():
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "sharded.py"))["main"]()
    return "ran"


@scenario
def static_graph():
    model, verdicts = ddp(Net(), static_graph=True), []
    for _ in range(2):
        verdicts.append(compared(model).verdict)
        model(BATCH).sum().backward()
    return verdicts


def contract_share(seed=0, epsilon=contract.EPSILON):
    """Each rank holds half the rows of fc1's weight, and half the columns of fc2's."""
    whole = Replicate()
    plan = {"fc1": ColwiseParallel(output_layouts=whole), "fc2": RowwiseParallel(input_layouts=whole)}
    net = parallelize_module(test_torch_contract.torch_net(seed, epsilon), MESH, plan)
    return share_of(runner_for(net, "model"))


def hold_contract_share(held, key, seed, epsilon):
    held[key] = contract_share(seed, epsilon)


class ShardedContract(test_torch_contract.TestTorch):
    promised = (
        *(contract.InFloat64, contract.ShowsLayers, contract.Inspects, contract.BindsInputs),
        *(contract.KeepsState, contract.HasStructure, contract.Saves, contract.Differentiates),
    )

    def __init__(self, team, roles):
        self.team, self.roles, self.numbers = team, roles, itertools.count()

    def runner(self, *, seed=0, epsilon=contract.EPSILON):
        key = "contract", next(self.numbers)
        self.team.each(hold_contract_share, key, seed, epsilon)
        reference = super().runner(seed=seed, epsilon=epsilon)
        return replace(sharded.beside(reference, self.team, self.roles), key=key)

    def outcome(self, name):
        test = getattr(self, name)
        try:
            test(*[FOLDER] * len(inspect.signature(test).parameters))
        except pytest.skip.Exception as reason:
            return "skipped", str(reason)
        except (Exception, pytest.fail.Exception):
            return "failed", traceback.format_exc()
        return "passed", ""


@scenario
def runner_contract():
    def lead(team, roles):
        suite = ShardedContract(team, roles)
        return {name: suite.outcome(name) for name in dir(suite) if name.startswith("test_")}

    return sharded.led(contract_share(), "contract", [], {}, lead)


SCENARIOS["two_distributed"] = lambda: stillsame.compare(ddp(Net()), ddp(Net()), BATCH)
SCENARIOS["wrong_arguments"] = lambda: stillsame.compare(Net(), tp(Net()), {"y": BATCH})
SCENARIOS["full_trace"] = lambda: stillsame.record(tp(Net()), BATCH, FOLDER / "full.trace", full=True)
SCENARIOS["plain_fresh"] = lambda: stillsame.check(tp(Net()), BATCH, fresh=Net, checks="state-dict")


@scenario
def other_calls():
    model = tp(Net())
    return stillsame.check(model, BATCH) if RANK else compared(model)


def raising_on_rank_one(net):
    def hook(module, args):
        if RANK == 1:
            raise ZeroDivisionError("planted")

    net.act.register_forward_pre_hook(hook)
    return net


SCENARIOS["raises_and_nobody_waits"] = lambda: compared(ddp(raising_on_rank_one(Net())))


@scenario
def raises_while_the_other_waits():
    """It breaks the process group, so no collective may follow."""
    model = tp(raising_on_rank_one(Net()))
    dist.barrier()
    os.environ["STILLSAME_RANK_TIMEOUT"] = "3"
    return compared(model)


@scenario
def never_calls():
    os.environ["STILLSAME_RANK_TIMEOUT"] = "0.1"
    model = Net()
    model.head.bias = nn.Parameter(DTensor.from_local(model.head.bias.detach(), MESH))
    return None if RANK else compared(model)


def answer(run):
    try:
        result = run()
    except Exception as error:
        return {"error": type(error).__name__, "message": str(error), "traceback": traceback.format_exc()}
    return result.to_dict() if isinstance(result, stillsame.Report) else result


if __name__ == "__main__":
    chosen = [name for name in SCENARIOS if name.startswith(tuple(sys.argv[2:]) or "")]
    answers = {}
    for name in chosen:
        answers[name] = answer(SCENARIOS[name])
        (FOLDER / f"rank-{RANK}.json").write_text(json.dumps(answers))
