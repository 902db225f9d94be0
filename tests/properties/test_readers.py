"""Whatever a file or a target holds, a reader gives a result or a UsageError."""

import copy
import io
import json
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from properties.examples import examples
from targets.target_fixtures import write
from traces.trace_files import document_of, rewritten
from traces.trace_nets import batch, stack

import stillsame
from stillsame import UsageError
from stillsame.cli.config import find_models
from stillsame.targets.inputs.choose import choose_inputs
from stillsame.targets.load import load_target
from stillsame.targets.spec import parse_target
from stillsame.targets.target import Trust
from stillsame.traces.file import read_trace

pytestmark = pytest.mark.usefixtures("workspace")

ODD = [None, True, False, -1, 0, 1, 3, 2**31, 10**30, 1.5, -1e308, float("nan"), float("inf")]
ODD += ["", "x", "0", "\0", "\udcff", "own", "results", "array.0", "int64", "bfloat16", "complex64"]
KEYS = st.sampled_from(["x", "", "arr_0", "array", "dtype", "label", "result", "tuple", "dict", "target"])
VALUES = st.recursive(
    st.sampled_from(ODD),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner),
    max_leaves=8,
)


@st.composite
def damaged(draw, data):
    """A few bytes overwritten, cut out or put in."""
    random = draw(st.randoms(use_true_random=True))
    for _ in range(random.randint(1, 3)):
        at = random.randrange(min(len(data), random.choice([16, 200, len(data)])) + 1)
        new = random.choice([b"", random.randbytes(1), b"9", b"-", b"\xff" * 4, b"9" * 12, data[at : at + 9]])
        data = data[:at] + new + data[at + random.choice([len(new), len(new), 0, 1, len(data)]) :] or b" "
    return data


def places(value, kind=()):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        field = (*kind, key if isinstance(key, str) and len(value) < 12 else "")
        yield field, value, key
        if isinstance(item, dict | list):
            yield from places(item, field)


@st.composite
def mangled(draw, document):
    """One field gone, odd, or holding what another of its kind holds."""
    random, document, fields = draw(st.randoms(use_true_random=True)), copy.deepcopy(document), {}
    for field, holder, key in places(document):
        fields.setdefault(field, []).append((holder, key))
    alike = random.choice(list(fields.values()))
    (holder, key), (other, other_key) = random.choice(alike), random.choice(alike)
    how = random.choice(["gone", "odd", "nested", "another's"])
    if how == "gone":
        del holder[key]
    elif how == "another's":
        holder[key] = copy.deepcopy(other[other_key])
    else:
        holder[key] = random.choice(ODD) if how == "odd" else draw(VALUES)
    return document


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    folder = tmp_path_factory.mktemp("traces")
    inputs = {"x": batch(), "attention_mask": (torch.arange(7) < torch.tensor([[7], [5], [6]])).long()}
    stillsame.record(stack(), inputs, folder / "sound", full=True)
    stillsame.record(stack(eps=1e-3), inputs, folder / "other", full=True)
    return folder / "sound", folder / "other"


def is_clear(error, name):
    return name in str(error) and str(error).endswith((".", "?"))


def reports_on(trace, others):
    for other in others:
        for pair in ((trace, other), (other, trace)):
            with suppress(UsageError):
                report = stillsame.diff(*pair)
                json.dumps(report.to_dict(), allow_nan=False)
                assert str(report).startswith(report.verdict.upper())


def judged_or_refused(trace, others):
    try:
        read_trace(trace)
    except UsageError as error:
        assert is_clear(error, trace.name), error
    else:
        reports_on(trace, others)
        with suppress(UsageError):
            choose_inputs([load_target(parse_target("mlp.py:bare"), Trust())], trace, Trust())


@examples(100)
@given(st.data())
def test_a_traces_bytes(traces, data):
    Path("fuzzed").write_bytes(data.draw(damaged(traces[0].read_bytes())))
    judged_or_refused(Path("fuzzed"), traces)


@examples(100)
@given(st.data())
def test_a_traces_document(traces, data):
    document = data.draw(mangled(document_of(traces[0])))
    judged_or_refused(rewritten(Path("fuzzed"), document, traces[0]), traces)


PIECES = [
    "mlp.py",
    ":build",
    "mlp",
    "hf:",
    "a/b",
    "weights=",
    "n=",
    "m=",
    "~",
    ".py",
    ".onnx",
    "saved",
    "1",
    "null",
]
PIECES += [*',,,:=./[]{}" \n\0\udcff*é', "x" * 300, "[" * 1200, "9" * 2000, "~\0"]
TARGETS = st.builds(
    lambda head, rest: head + "".join(rest),
    st.sampled_from(["", "mlp.py:build,", "mlp.py:build,n=", "mlp.py:build,weights=", "hf:"]),
    st.lists(st.sampled_from(PIECES), max_size=8),
)


@examples(300)
@given(TARGETS)
@example("~\0")
@example(f"mlp.py:build,weights={'x' * 300}")
def test_a_target(text):
    write("saved/config.json", "{}")
    try:
        spec = parse_target(text)
    except UsageError as error:
        assert str(error).endswith("."), error
    else:
        assert spec.kind in ("module", "pretrained") or Path(spec.location).is_file()


@examples(50)
@given(st.dictionaries(st.sampled_from(["n", "a.b", "é"]), VALUES), st.sampled_from([",", ", "]))
def test_json_arguments_arrive_as_they_were_written(arguments, comma):
    text = comma.join(["mlp.py:build", *(f"{name}={json.dumps(v)}" for name, v in arguments.items())])
    assert json.dumps(parse_target(text).arguments) == json.dumps(arguments)


def saved(save, *arrays, **named):
    save(file := io.BytesIO(), *arrays, **named)
    return file.getvalue()


X = np.arange(8, dtype="float32").reshape(2, 4)
SAMPLES = {
    "x.npy": saved(np.save, X),
    "x.npz": saved(np.savez, x=X),
    "X.NPZ": saved(np.savez_compressed, X),
    "x.safetensors": safetensors.numpy.save({"x": X}),
    "x.json": json.dumps({"x": X.tolist()}).encode(),
    "X.JSON": json.dumps(X.tolist()).encode("utf-16"),
}
DTYPES = [*np.typecodes["All"].replace("O", ""), "U3", ">i4", "i4,f4"]
FILES = st.one_of(
    *(st.tuples(st.just(name), damaged(data)) for name, data in SAMPLES.items()),
    st.tuples(st.just("x.json"), VALUES.map(lambda value: json.dumps(value).encode())),
    st.builds(
        lambda dtype, shape: ("x.npy", saved(np.save, np.zeros(shape, dtype))),
        st.sampled_from(DTYPES),
        st.sampled_from([(2, 4), (), (0,), (1,) * 20]),
    ),
)


@examples(300)
@given(FILES, st.sampled_from(["mlp.py:bare", "mlp.py:build"]))
def test_an_input_file(file, target):
    name, content = file
    Path(name).write_bytes(content)
    try:
        inputs = choose_inputs([load_target(parse_target(target), Trust())], Path(name), Trust()).first
    except UsageError as error:
        assert is_clear(error, name), error
    else:
        assert isinstance(inputs, tuple | dict) and inputs


CONFIG = b"""[tool.stillsame]
checks = ["repeat"]
accept = ["setting:a.*"]
targets = ["mlp.py:build", { target = "mlp.py:bare", inputs = "x.npy", python = "-", accept = [] }]
"""
TOML_VALUES = st.recursive(
    st.sampled_from(["1", "true", "nan", "1979-05-27", '""', '"mlp.py:build"', '":"', '"\\u0000"']),
    lambda inner: (
        st.lists(inner, max_size=2).map(lambda items: f"[{', '.join(items)}]")
        | st.dictionaries(
            st.sampled_from(["target", "inputs", "python", "checks", "accept", "x"]), inner
        ).map(lambda table: f"{{{', '.join(f'{key} = {value}' for key, value in table.items())}}}")
    ),
    max_leaves=5,
)
TABLES = st.builds(
    lambda key, value: f"{key} = {value}\n".encode(),
    st.sampled_from(["tool.stillsame.targets", "tool.stillsame", "tool"])
    | st.sampled_from(["checks", "accept"]).map('[tool.stillsame]\ntargets = ["m:f"]\n{}'.format),
    TOML_VALUES,
)


@examples(200)
@given(damaged(CONFIG) | TABLES)
def test_the_projects_configuration(content):
    Path(".git").mkdir(exist_ok=True)
    Path("pyproject.toml").write_bytes(content)
    try:
        _, models = find_models()
    except UsageError as error:
        assert is_clear(error, "pyproject.toml"), error
    else:
        assert models and all(isinstance(model.target, str) for model in models)
