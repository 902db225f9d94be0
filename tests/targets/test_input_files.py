import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from targets.target_fixtures import save_tokenizer, write

from stillsame import UsageError
from stillsame.targets.inputs.choose import choose_inputs
from stillsame.targets.load import load_target
from stillsame.targets.spec import parse_target
from stillsame.targets.target import Trust

pytestmark = pytest.mark.usefixtures("workspace")

X = np.arange(8).reshape(2, 4)


def read(file, target="mlp.py:bare", **trust):
    return choose_inputs([load_target(parse_target(target), Trust())], Path(file), Trust(**trust))


@pytest.fixture
def text_model(save_tiny):
    save_tokenizer(folder := save_tiny("LlamaForCausalLM"))
    return folder


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("x.npy", lambda file: np.save(file, X.astype("float64"))),
        ("X.NPY", lambda file: np.save(file, np.asfortranarray(X.astype(">f4")))),
        ("x.npz", lambda file: np.savez(file, X.astype("float16"))),
        ("x.npz", lambda file: np.savez_compressed(file, x=X.astype("float64"))),
        ("x.safetensors", lambda file: file.write(safetensors.numpy.save({"x": X.astype("float64")}))),
        ("x.json", lambda file: file.write(json.dumps(X.tolist()).encode("utf-8-sig"))),
        ("x.json", lambda file: file.write(json.dumps({"x": X.tolist()}).encode("utf-16"))),
    ],
)
def test_arrays_arrive_in_the_models_dtype(name, save):
    with Path(name).open("wb") as file:
        save(file)
    inputs = read(name).first
    (tensor,) = inputs.values() if isinstance(inputs, dict) else inputs
    assert (tensor.dtype, tensor.tolist()) == (torch.float32, X.tolist())


@pytest.mark.parametrize("dtype", ["int32", "uint16", "float64"])
def test_token_ids_become_int64(text_model, dtype):
    np.save("ids.npy", X.astype(dtype))
    ids = read("ids.npy", text_model).first["input_ids"]
    assert (ids.dtype, ids.tolist()) == (torch.int64, X.tolist())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_prompts(text_model, encoding, newline):
    Path("p.TXT").write_bytes(newline.join(["one two three", "", "  ", "café ", ""]).encode(encoding))
    inputs = read("p.TXT", text_model).first
    assert inputs["input_ids"].tolist() == [[9, 10, 11], [8, 0, 0]]
    assert inputs["attention_mask"].tolist() == [[1, 1, 1], [1, 0, 0]]


def test_many_prompts_are_all_run_in_small_batches(text_model):
    chosen = read(write("p.txt", "one two\n" * 20), text_model)
    assert [len(batch["input_ids"]) for batch in (chosen.first, *chosen.more)] == [8, 8, 4]


def test_an_encoder_decoder_gets_decoder_tokens_and_a_note(save_tiny):
    chosen = read(write("x.json", "[[5, 6, 7]]"), save_tiny("T5ForConditionalGeneration"))
    assert len(chosen.first["decoder_input_ids"]) == 1
    assert "no decoder_input_ids" in chosen.notes[0]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.json", b'{"Input_IDs": [[1]]}', "Did you mean 'input_ids'"),
        ("x.json", b'{"input_ids": [[1]], "mask": [[1]]}', "Did you mean 'attention_mask'"),
        ("x.json", b'{"attention_mask": [[1]]}', "lacks input_ids"),
        ("x.json", b'{"input_ids": "one"}', "not an array"),
        ("x.json", b'{"input_ids": [[1]], "input_ids": [[2]]}', "twice"),
        ("x.json", b'{"input_ids": [[1]], "attention_mask": [[NaN]]}', "NaN"),
        ("x.json", b'{"input_ids": [[1, 2]], "attention_mask": [[1]]}', "one shape"),
        ("x.json", b"[[1, 2], [3]]", "unequal length"),
        ("x.json", b"[[1.5]]", "whole numbers"),
        ("x.json", b"[[1, null]]", "other than numbers"),
        ("x.json", b"[[1,]]", "line 1"),
        ("x.json", b"[[]]", "no inputs"),
        ("x.txt", b"\n \n", "no inputs"),
        ("x.txt", "one\ncafé au".encode("cp1252"), "line 2"),
        ("x.txt", b"one\n" + b"two " * 3000, "Line 2 of x.txt has 3,000 tokens"),
        ("x.npy", b"1,2,3", "not a NumPy file"),
        ("x.npz", b"PK\x03\x04cut", "could not be read"),
        ("x.safetensors", b"cut", "could not be read"),
        ("x.xlsx", b"1,2", "not a kind of file"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_mistakes(text_model, name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(UsageError, match=message):
        read(name, text_model)


def test_complex_values_are_not_cut_down_to_real_ones(text_model):
    np.save("ids.npy", X + 1j)
    with pytest.raises(UsageError, match="is complex"):
        read("ids.npy", text_model)


def test_prompts_need_a_text_model_with_a_tokenizer(save_tiny):
    write("p.txt", "one")
    with pytest.raises(UsageError, match="not a transformers text model"):
        read("p.txt")
    with pytest.raises(UsageError, match="no usable tokenizer"):
        read("p.txt", save_tiny())


def test_object_arrays_need_trust():
    np.save("x.npy", {"x": X / 2})
    with pytest.raises(UsageError, match="--trust-pickle"):
        read("x.npy")
    assert read("x.npy", pickle=True).first["x"].tolist() == (X / 2).tolist()


@pytest.mark.parametrize("misfit", ["null", '"N/A"', '"3.5"'])
def test_a_value_that_is_no_number_is_named_with_its_place(misfit):
    with pytest.raises(UsageError, match=rf"'x' in x.json .*: {misfit} at \[1, 0\]"):
        read(write("x.json", f'{{"x": [[1, 2], [{misfit}, 4]]}}'))
