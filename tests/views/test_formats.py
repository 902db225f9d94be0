"""Markdown, JUnit, the schema, reproductions and notebooks."""

import base64
import io
import json
import subprocess
import sys
from importlib.resources import files
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from markdown_it import MarkdownIt
from nets import Apply, mlp, mlps, rows
from views.reports import HOSTILE, gelu_report, hostile_report

import stillsame
from stillsame.report import junit, markdown, plots, project
from stillsame.report.exhibit import LayerGap, Sample
from stillsame.report.project import Entry
from stillsame.report.repro import repro_files

SCHEMA = json.loads(files("stillsame.report").joinpath("report.schema.json").read_text())


def test_markup_in_names_is_text_in_markdown():
    text = markdown.render([Entry(HOSTILE, hostile_report()), Entry("other", None, HOSTILE)])
    page = ElementTree.fromstring(f"<p>{MarkdownIt().enable('table').render(text)}</p>")
    tags = {
        "p",
        "h3",
        "strong",
        "code",
        "ul",
        "li",
        "table",
        "thead",
        "tbody",
        "tr",
        "th",
        "td",
        "blockquote",
    }
    assert {element.tag for element in page.iter()} == tags
    assert HOSTILE.replace("\x1b", "\\x1b") in "".join(page.find("blockquote").itertext())
    assert "\x1b" not in text


def junit_counts(*entries):
    root = ElementTree.fromstring(junit.render(entries))
    return [int(root.get(key)) for key in ("tests", "failures", "errors", "skipped")], root


def test_junit_has_a_case_for_each_check():
    clean = stillsame.check(mlp(), rows(), checks="repeat,padding")
    counts, root = junit_counts(
        Entry(HOSTILE, hostile_report()), Entry("clean", clean), Entry("lost", None, HOSTILE)
    )
    assert counts == [4, 1, 1, 1]
    assert "<script>window_pwned" in root.find(".//failure").text


def test_junit_is_green_only_for_same():
    assert junit_counts(Entry("", gelu_report(accept="setting")))[0] == [1, 0, 0, 0]
    assert junit_counts(Entry("", stillsame.check(mlp(), rows(), checks="padding")))[0] == [2, 0, 1, 1]


def test_reports_fit_the_schema_and_a_broken_one_does_not():
    jsonschema = pytest.importorskip("jsonschema")
    overflow = stillsame.compare(*mlps(Apply(torch.sin), Apply(torch.log)), rows())
    reports = [gelu_report(), hostile_report(), overflow, stillsame.check(mlp(), rows(), checks="repeat")]
    for report in reports:
        jsonschema.validate(json.loads(json.dumps(report.to_dict(), allow_nan=False)), SCHEMA)
    jsonschema.validate(project.to_dict([Entry("a", overflow), Entry("b", None, "no file")]), SCHEMA)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({**overflow.to_dict(), "verdict": "fine"}, SCHEMA)


def port_report():
    model = mlp(torch.nn.GELU())
    weights = [parameter.detach().clone() for parameter in model.parameters()]
    linear = torch.nn.functional.linear
    return stillsame.compare(model, lambda x: linear(linear(x, *weights[:2]).relu(), *weights[2:]), rows())


@pytest.mark.parametrize("make", [gelu_report, hostile_report, port_report])
def test_the_reproduction_runs_without_stillsame(make, tmp_path):
    report = make()
    for name, content in repro_files(report).items():
        (tmp_path / name).write_bytes(content)
    blocked = "import runpy, sys; sys.modules.update(stillsame=None, torch=None); runpy.run_path(sys.argv[1])"
    done = subprocess.run(
        [sys.executable, "-c", blocked, tmp_path / "repro.py"], capture_output=True, text=True, check=False
    )
    assert (done.returncode, done.stderr) == (1, "")
    shown = float(done.stdout.partition("relative gap: ")[2].split()[0])
    assert shown == pytest.approx(report.findings[0].evidence["layer_gap"], rel=0.3)
    assert np.load(tmp_path / "arrays.npz").files == ["a", "b", "input_0"]


def test_a_diff_of_traces_has_a_plot_too(tmp_path):
    a, b = mlps(torch.nn.GELU(), torch.nn.GELU("tanh"))
    x = rows()
    for name, model in {"a": a, "b": b}.items():
        stillsame.record(model, x, tmp_path / name, full=True)
    assert stillsame.diff(tmp_path / "a", tmp_path / "b").to_html().count("<svg") == 2


def test_a_notebook_shows_reports_and_summaries_inline():
    nbclient, nbformat = map(pytest.importorskip, ("nbclient", "nbformat"))
    cells = [
        "import torch, stillsame\nfrom torch.nn import GELU, Sequential\nx = torch.randn(4, 8)",
        "stillsame.compare(Sequential(GELU()), Sequential(GELU('tanh')), x)",
        "model = Sequential()\nmodel.add_module('<b>', torch.nn.Linear(8, 2))\nstillsame.summary(model, x)",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.NotebookClient(notebook, timeout=600).execute()
    report, summary = (cell.outputs[-1]["data"] for cell in notebook.cells[1:])
    assert "<svg" in report["text/html"]
    assert report["text/plain"].startswith("DIFFERS")
    assert "&lt;b&gt; (Linear)" in summary["text/html"]


@pytest.mark.parametrize("wrong", [1.0, np.nan, np.inf])
def test_one_bad_element_shows_in_a_small_heat_map(wrong):
    image = pytest.importorskip("PIL.Image")
    a = np.zeros((4, 500, 3000), np.float32)
    b = a.copy()
    b[3, 499, 0] = wrong
    svg = plots.error_map(Sample({}, a, b, False))
    data = ElementTree.fromstring(svg).find("image").get("href").partition(",")[2]
    brightness = np.array(image.open(io.BytesIO(base64.b64decode(data))).convert("L"))
    assert np.argwhere(brightness > brightness.min()).tolist() == [[95, 0]]
    assert len(svg) < 10_000


def test_any_gap_is_drawn_inside_the_plot():
    layers = [LayerGap("", "", gap, None) for gap in (0.0, 1e-30, 1e-6, 1e9, np.inf, np.nan)]
    curve = ElementTree.fromstring(plots.gaps_by_layer(layers, 2)).find("path[@class='curve']")
    heights = [float(point.split(",")[1]) for point in curve.get("d").split("L")]
    assert heights[0] == heights[1] > heights[2] > heights[3] == heights[4] == heights[5] > 0
