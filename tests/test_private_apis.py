"""Torch's private APIs are used in one package, and where one is gone or changed, checks are skipped."""

import ast
import copy
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch._dynamo
import torch.distributed as dist
from nets import mlp, mlps, reason, rows, statuses
from torch import nn

import stillsame
from stillsame.backends.torch.private import needs

PACKAGE = Path(stillsame.__file__).parent
VERSION = f"torch {torch.__version__} "
APART = ("worker/", "backends/torch/private/")
NOT_TORCHS = {
    *("_getframe", "_fields", "_make", "_asdict", "_replace", "_find_and_load"),  # Python's
    *("_bit_generator", "_tqdm_active", "_attn_implementation"),  # NumPy's and transformers'
    *("_keys_to_ignore_on_load_unexpected", "_class_name"),  # transformers' and diffusers'
    *("_ns", "_ids", "_mask", "_sym_", "_extra_state", "_NL"),  # parts of names
}
# The simulated device knows it as a function that it is shown, and never calls it.
ONLY_RECOGNISED = {"_parse_to"}


def private_names(source):
    """Those that it imports, reads from another's object, or spells out in a string."""
    nodes = list(ast.walk(ast.parse(source)))
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    classes = {node.name for node in nodes if isinstance(node, ast.ClassDef)}
    for node in nodes:
        if isinstance(node, ast.Attribute) and is_self(node.value) and isinstance(node.ctx, ast.Store):
            own.add(node.attr)
    found = set()
    for node in nodes:
        if isinstance(node, ast.Attribute) and not is_self(node.value) and node.attr not in own:
            found.add(node.attr)
        elif isinstance(node, ast.alias):
            found.update(node.name.split("."))
        elif isinstance(node, ast.ImportFrom):
            found.update((node.module or "").split("."))
        elif isinstance(node, ast.Constant) and re.fullmatch(r"[\w.]+", str(node.value)):
            # An operator's name is only compared with those that the dispatcher shows.
            found.update(name for name in str(node.value).split(".") if not is_operator(name))
    return {name for name in found if re.match(r"_[A-Za-z]", name)} - classes - NOT_TORCHS - ONLY_RECOGNISED


def is_self(node):
    return getattr(getattr(node, "func", node), "id", None) in ("self", "cls", "super")


def is_operator(name):
    return name.startswith("_") and hasattr(torch.ops.aten, name)


def test_no_other_file_touches_a_private_name():
    sources = {path.relative_to(PACKAGE).as_posix(): path.read_text() for path in PACKAGE.rglob("*.py")}
    found = {
        name: names
        for name, source in sources.items()
        if name.startswith("backends/torch/") or re.search(r"^ *(import|from) torch\b", source, re.MULTILINE)
        if not name.startswith(APART) and name != "backends/jax_keras/keras/private.py"
        if (names := private_names(source))
    }
    # `Module.to` is written with `_apply`, and the probe of modules looks for it.
    found["backends/torch/checkpoints.py"] = found.get("backends/torch/checkpoints.py", set()) - {"_apply"}
    assert {name: names for name, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "line",
    [
        "torch._C.DisableTorchFunction()",
        "import torch._C",
        "from torch._C import Generator",
        "from torch import _C",
        "getattr(torch, '_C')",
        "sys.modules.get('torch._C')",
    ],
)
def test_a_private_name_would_be_seen(line):
    assert private_names(line) == {"_C"}


def missing(_):
    raise AttributeError("it is gone")


GONE = object()
BASICS = {
    "_disable_current_modes": ("torch.utils._python_dispatch._disable_current_modes", GONE),
    "DisableTorchFunction": ("torch._C.DisableTorchFunction", GONE),
    "_schema": ("torch._ops.OpOverload._schema", property(missing)),
    "is_view": ("torch._ops.OpOverload.is_view", property(lambda _: False)),
    "_cdata": ("torch.UntypedStorage._cdata", property(missing)),
    "_cdata, changed": ("torch.UntypedStorage._cdata", property(lambda _: 1)),
    "_base": ("torch.Tensor._base", property(missing)),
    "_make_subclass, changed": ("torch.Tensor._make_subclass", staticmethod(lambda data: data)),
    "_post_accumulate_grad_hooks": ("torch.Tensor.register_post_accumulate_grad_hook", lambda *_: None),
    "_apply": ("torch.nn.Module._apply", GONE),
}


@pytest.fixture
def break_torch(monkeypatch):
    """Takes an API away or replaces it, in a process that has not tried any out yet."""

    def change(name, value=GONE):
        monkeypatch.setattr(needs, "met", set())
        if value is GONE:
            monkeypatch.delattr(name)
        else:
            monkeypatch.setattr(name, value, raising=False)

    return change


def assert_skipped(report, *names):
    assert (report.verdict, report.findings) == ("inconclusive", []), report
    for name in names:
        assert statuses(report)[name] == "skipped", report
        assert reason(report, name).startswith(VERSION), report


@pytest.mark.parametrize("api", BASICS.values(), ids=BASICS)
def test_without_a_basic_api_nothing_is_judged(api, break_torch):
    model, other = mlps(nn.ReLU(), nn.Tanh())
    break_torch(*api)
    assert_skipped(stillsame.check(model, rows()), "inputs", "state-dict", "seeding")
    assert_skipped(stillsame.compare(model, model, rows()), "outputs")
    assert_skipped(stillsame.compare(model, other, rows()), "outputs")


def test_every_other_call_says_so_too(break_torch, tmp_path):
    model, ran = mlp(), []
    break_torch(*BASICS["_cdata"])
    assert_skipped(stillsame.reproducible(rows), "seeding")
    assert_skipped(stillsame.check_generation(nn.Embedding(8, 8), [1], generate=list), "generation")
    assert_skipped(stillsame.check_resume(dict, print, save=print, load=print), "resume")
    with pytest.raises(stillsame.Changed) as raised, stillsame.unchanged(model, rows()):
        ran.append(True)
    assert ran
    assert_skipped(raised.value.report, "outputs")
    with pytest.raises(stillsame.UsageError, match=re.escape(VERSION)):
        stillsame.summary(model)
    with pytest.raises(stillsame.UsageError, match=re.escape(VERSION)):
        stillsame.record(model, rows(), tmp_path / "model.trace")
    assert not list(tmp_path.iterdir())


def test_the_command_survives_what_is_missing_as_it_is_imported(tmp_path):
    (tmp_path / "net.py").write_text("import torch\nbuild = lambda: (torch.nn.ReLU(), torch.ones(2))\n")
    program = (
        "import sys, torch\n"
        "del torch.utils._python_dispatch.TorchDispatchMode, torch._C._disabled_torch_function_impl\n"
        "from stillsame.cli import main\n"
        "import stillsame.backends.torch.summary\n"
        "sys.exit(main(['check', 'net.py:build', '--json']))"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 3, done.stderr
    first = json.loads(done.stdout)["checks"][0]
    assert first["status"] == "skipped"
    assert first["reason"].startswith(VERSION)
    assert "TorchDispatchMode" in first["reason"]


@pytest.mark.parametrize(
    ("check", "api"),
    [
        ("device", ["torch._C._functorch.get_unwrapped", lambda tensor: tensor.clone()]),
        ("device", ["torch._C._set_cudnn_enabled"]),
        ("training", ["torch._C._functorch.is_functorch_wrapped_tensor"]),
        ("seeding", ["torch._dynamo.eval_frame.OptimizeContext"]),
        ("compile", ["torch._TorchCompileInductorWrapper"]),
        ("compile", ["torch._dynamo.convert_frame.input_codes"]),
        ("compile", ["torch._C._dynamo.eval_frame.reset_code", lambda code, frame: None]),
        ("torchscript", ["torch._dynamo.eval_frame.cached_backends"]),
        ("export", ["torch._subclasses.fake_tensor.is_fake", lambda value: False]),
    ],
    ids=lambda value: value if isinstance(value, str) else value[0].rpartition(".")[2],
)
def test_only_the_check_that_needs_an_api_is_skipped(check, api, break_torch, monkeypatch):
    monkeypatch.setattr("stillsame.backends.torch.devices.moves.real_device_for", lambda model: None)
    break_torch(*api)
    report = stillsame.check(mlp(), rows(), checks=["repeat", check])
    assert_skipped(report, check)
    assert statuses(report) == {"repeat": "identical", check: "skipped", "coverage": "inconclusive"}


def test_the_other_checks_still_find_a_fault(break_torch):
    break_torch("torch._TorchCompileInductorWrapper")
    report = stillsame.check(mlp(nn.ReLU(inplace=True))[1:], rows(), checks=["inputs", "compile"])
    assert (report.verdict, statuses(report)["compile"]) == ("differs", "skipped")


def test_compilations_go_uncounted(break_torch):
    model = torch.compile(mlp(), backend="eager")
    break_torch("torch._dynamo.utils.guard_failures")
    assert_skipped(stillsame.check(model, rows(), checks="cost"), "cost")


def test_only_a_scripted_model_needs_the_way_into_torchscript(break_torch):
    model = mlp()
    scripted = torch.jit.script(model)
    break_torch("torch._C._jit_debug_module_iterators")
    assert_skipped(stillsame.compare(model, scripted, rows()), "outputs")
    assert stillsame.compare(model, copy.deepcopy(model), rows()).verdict == "same"


def test_a_compiled_wrapper_of_another_make_is_not_taken_for_the_model():
    wrapper = torch.compile(mlp(), backend="eager")
    wrapper._modules["inner"] = vars(wrapper)["_orig_mod"] = wrapper._modules.pop("_orig_mod")
    assert_skipped(stillsame.check(wrapper, rows(), fresh=mlp), "state-dict")


def test_a_summary_falls_back_on_a_real_run(break_torch):
    inferred = stillsame.summary(mlp(), rows())
    break_torch("torch._C._set_throw_on_mutable_data_ptr")
    real = stillsame.summary(mlp(), rows())
    assert (inferred.shapes, real.shapes, real.layers) == ("inferred", "real-run", inferred.layers)
    assert VERSION in real.notes[0]


@pytest.mark.parametrize("imported", ["torch", "jax"])
def test_a_sharded_model_is_not_judged_by_its_shard(imported, break_torch, monkeypatch):
    from torch.distributed._tensor import DeviceMesh, Shard, distribute_tensor

    pytest.importorskip(imported)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model = nn.Linear(8, 8)
        model.weight = nn.Parameter(distribute_tensor(model.weight.data, DeviceMesh("cpu", [0]), [Shard(0)]))
        break_torch("torch.distributed._tensor.Shard._split_tensor")
        assert_skipped(stillsame.check(model, rows(), checks="replicas"), "replicas")
    finally:
        dist.destroy_process_group()
