"""Tables, chats, images and audio as inputs, and the totals over them."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from targets.target_fixtures import save_tokenizer, write
from targets.test_libraries import edited
from targets.test_pretrained import load

import stillsame
from stillsame import UsageError
from stillsame.cli import main
from stillsame.targets.inputs.choose import choose_inputs
from stillsame.targets.inputs.files import read_inputs
from stillsame.targets.inputs.paths import with_column
from stillsame.targets.target import Trust

pytestmark = pytest.mark.usefixtures("workspace")

TEXTS = ["one, two", 'café "three"', "one\ntwo"]
CSV = 'id,text\n1,"one, two"\n2,"café ""three"""\n3,"one\ntwo"\n'
CHAT = [{"role": "user", "content": "one"}]


def values(name, content=None, column=None):
    if content is not None:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [example.value for example in read_inputs(*with_column((Path(name),), column), Trust())]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("x.csv", CSV),
        ("x.csv", CSV.replace("\n", "\r\n").encode("utf-8-sig")),
        ("X.CSV", 'sep=;\nID;Text ;\n1;one, two;\n;;\n2;"café ""three""";\n3;"one\ntwo";\n'),
        ("x.csv", f"Text\n,\n{CSV}id,text\n\n"),
        ("x.tsv", 'id\ttext\n1\tone, two\n2\tcafé "three"\n3\t"one\ntwo"'.encode("utf-16")),
        ("x.jsonl", "\r\n\r\n".join(json.dumps({"id": 1, "text": text}) for text in TEXTS)),
        ("x.jsonl", "\n".join(map(json.dumps, TEXTS))),
        ("x.json", json.dumps([{"body": text} for text in TEXTS])),
    ],
    ids=lambda value: value[:7] if isinstance(value, str) else "",
)
def test_a_table_as_it_is_really_saved(name, content):
    assert values(name, content) == TEXTS


def test_parquet_with_a_column_of_texts_chats_or_images():
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    columns = {"body": TEXTS, "talk": [CHAT] * 3, "photo": [{"bytes": b"PNG", "path": "a.png"}] * 3}
    parquet.write_table(pyarrow.table(columns), "x.parquet")
    assert [values("x.parquet", column=name) for name in columns] == [TEXTS, [CHAT] * 3, [b"PNG"] * 3]


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("x.csv", CSV, ["--column", "txet"], "has no column 'txet'"),
        ("x.csv", "prompt,text\na,b", [], "Name one with --column"),
        ("x.csv", "body,type\nWhy?,question\nSo.,answer", [], "has the columns 'body' and 'type'"),
        ("x.csv", "\ufeff", [], "holds no inputs"),
        ("x.csv", "one two\nthree", [], "If it has no header"),
        ("x.csv", "id,text\n1,one\n2,one, two", [], "Row 3 of x.csv cannot be read (3 cells"),
        ("x.csv", 'id,text\n1,"one\n2,two', [], "Row 2 of x.csv cannot be read"),
        ("x.csv", CSV.encode("cp1252"), [], "not UTF-8 text (see line 3)"),
        ("x.csv", "id,text\n", [], "holds no inputs"),
        ("x.jsonl", '{"text": "a"}\n{"txt": "b"}', [], "Line 2 of x.jsonl has no 'text'"),
        ("x.jsonl", '{"text": "a"}\n{"text": ', [], "Line 2 of x.jsonl is not valid JSON"),
        ("x.jsonl", '{"text": 1.5}', [], "Line 1 of x.jsonl holds 1.5"),
        ("x.txt", "one", ["--column", "text"], "Leave it out"),
        ("x.png", "not a picture", [], "x.png cannot be decoded"),
        ("x.wav", "not a sound", [], "x.wav cannot be decoded"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_a_mistake_is_named_before_any_model_loads(name, content, options, message, capfd):
    pytest.importorskip("soundfile")
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    write("never.py", "def build():\n    raise SystemError")
    assert main(["compare", "never.py:build", "never.py:build", "--inputs", name, *options]) == 2
    assert message in " ".join(capfd.readouterr().err.split())


@pytest.fixture
def text_model(save_tiny):
    save_tokenizer(folder := save_tiny("LlamaForCausalLM"))
    return folder


def test_the_one_row_that_differs_is_found_among_many(text_model):
    write("x.csv", "text\n" + "one two\n" * 150 + "one <b>café\n" + "two one three\n" * 150)
    sound = stillsame.compare(text_model, text_model, "x.csv")
    assert (sound.verdict, sound.data.examples, sound.data.unequal) == ("same", 301, 0)

    other = edited(text_model, "config.json")
    weights = safetensors.torch.load_file(f"{other}/model.safetensors")
    weights["model.embed_tokens.weight"][8] *= -1
    safetensors.torch.save_file(weights, f"{other}/model.safetensors")
    report = stillsame.compare(text_model, other, "x.csv", column="text")
    assert (report.findings[0].where, report.findings[0].confirmed) == ("model.embed_tokens.weight", True)
    data = report.to_dict()["data"]
    assert [example["name"] for example in data["worst"]] == ["row 152"]
    ids = torch.tensor([[9, 3, 3, 3, 8]])
    p, q = (load(side).model(ids).logits.log_softmax(-1) for side in (text_model, other))
    assert (data["predictions"], data["changed"]) == (755, (p.argmax(-1) != q.argmax(-1)).sum())
    assert data["kl"] == pytest.approx((p.exp() * (p - q)).sum().item() / 755, rel=1e-3)
    assert "<td>one &lt;b&gt;café</td>" in report.to_html()


def test_chats_go_through_the_template(text_model):
    chats = write("x.jsonl", json.dumps({"messages": CHAT}))
    with pytest.raises(UsageError, match=r"Line 1 of x\.jsonl does not go through the chat template"):
        choose_inputs([load(text_model)], chats, Trust())
    write(
        f"{text_model}/chat_template.jinja",
        "in {{ messages[0].content }}{{ ' and' * add_generation_prompt }}",
    )
    assert choose_inputs([load(text_model)], chats, Trust()).first["input_ids"].tolist() == [[5, 9, 6]]


def test_a_folder_of_images(save_tiny):
    image = pytest.importorskip("PIL.Image")
    folder = save_tiny("CLIPModel")
    settings = {"image_processor_type": "CLIPImageProcessor", "size": 16, "crop_size": 16}
    write(f"{folder}/preprocessor_config.json", json.dumps(settings))
    write("photos/cats/._0.jpg", "what macOS leaves")
    write("photos/labels.csv", "")
    noise = np.random.default_rng(0).integers(256, size=(20, 30, 3), dtype=np.uint8)
    for number, mode in enumerate(["RGB", "L", "CMYK"]):
        image.fromarray(noise).convert(mode).save(f"photos/cats/{number}.JPG")
    image.fromarray(noise).convert("RGBA").save("photos/dog.png")
    report = stillsame.compare(folder, f"{folder},vision_config.hidden_act=relu", "photos")
    assert report.findings[0].where.startswith("vision_model")
    assert {x.name for x in report.data.worst} == {"cats/0.JPG", "cats/1.JPG", "cats/2.JPG", "dog.png"}
    assert any("labels.csv" in note for note in report.notes)


def test_sounds_are_mixed_down_and_resampled(save_tiny):
    soundfile = pytest.importorskip("soundfile")
    folder = save_tiny("Wav2Vec2ForCTC")
    write(f"{folder}/preprocessor_config.json", '{"feature_extractor_type": "Wav2Vec2FeatureExtractor"}')
    Path("sounds").mkdir()
    for rate, channels in ((16_000, 1), (44_100, 2)):
        tone = np.sin(2_000 * np.arange(rate // 10) / rate) / 2
        soundfile.write(f"sounds/{rate}.wav", np.stack([tone] * channels, axis=1), rate)
    plain, resampled = choose_inputs([load(folder)], Path("sounds"), Trust()).first["input_values"]
    assert torch.allclose(plain[50:-50], resampled[50:-50], atol=0.01)
