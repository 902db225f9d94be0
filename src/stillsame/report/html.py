"""The HTML view: one file that needs no network, or a fragment for a notebook."""

from __future__ import annotations

import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from stillsame.report import plots, prose, summary_text
from stillsame.report.exhibit import LayerGap, Sample
from stillsame.report.model import Report
from stillsame.report.project import Entry, verdict_of
from stillsame.report.summary import Summary
from stillsame.wording import printable, scientific


@dataclass(frozen=True)
class _Branch:
    layer: LayerGap
    name: str
    at_fault: bool
    open: bool
    inside: list[_Branch]


def page(entries: Sequence[Entry]) -> str:
    return _render(
        "page.html", sections=list(map(_section, entries)), verdict=verdict_of(entries), id="report"
    )


def fragment(report: Report) -> str:
    # A notebook may show many, and each script must find its own.
    return _render("report.html", sections=[_section(Entry("", report))], id=f"stillsame-{uuid.uuid4().hex}")


def summary_fragment(summary: Summary) -> str:
    return _render("summary.html", **summary_text.parts(summary)._asdict())


def _render(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(values)


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    templates.filters["scientific"] = scientific
    templates.globals["prose"] = prose
    return templates


def _section(entry: Entry) -> dict[str, Any]:
    findings = [] if entry.report is None else entry.report.findings
    shown = next((finding for finding in findings if finding.exhibit), None)
    section: dict[str, Any] = {"entry": entry, "shown": shown, "plot": None, "heat": None, "tree": None}
    if shown is None or shown.exhibit is None:
        return section
    if (model := shown.exhibit.model) and model.inside:
        paths = {layer.path for layer in _finishing(model)}
        faults = [_layer_of(f.where, paths) for f in findings if f.where is not None]
        also = {_layer_of(place, paths) for f in findings for place in f.evidence.get("also_at", ())}
        place = _layer_of(shown.where, paths) if shown.where is not None else None
        drawn = [
            x for x in _finishing(model) if x.gap is not None and (not x.inside or x.path in (place, ""))
        ]
        if len(drawn) > 1:
            first = next((i for i, layer in enumerate(drawn) if layer.path == place), None)
            section["plot"] = Markup(plots.gaps_by_layer(drawn, first))
        section["tree"] = _branch(model, "", set(faults), also)
    if shown.exhibit.weights:
        section["moved"] = Markup(plots.gaps_by_tensor(shown.exhibit.weights))
    if _can_be_mapped(sample := shown.exhibit.sample) and sample:
        section["heat"] = Markup(plots.error_map(sample))
    return section


def _can_be_mapped(sample: Sample | None) -> bool:
    return sample is not None and sample.a.shape == sample.b.shape and sample.a.size > 1


def _finishing(layer: LayerGap) -> Iterator[LayerGap]:
    for inner in layer.inside:
        yield from _finishing(inner)
    yield layer


def _layer_of(where: str, paths: set[str]) -> str:
    """A place may end in an attribute."""
    while where and where not in paths:
        where = where.rpartition(".")[0]
    return where


def _branch(layer: LayerGap, parent: str, faults: set[str], also: set[str]) -> _Branch:
    """Only first places are unfolded: a cause may recur in every block."""
    inside = [_branch(inner, layer.path, faults, also) for inner in layer.inside]
    name = layer.path.removeprefix(f"{parent}.") if layer.path else "(model)"
    leads_to_fault = any(inner.layer.path in faults or inner.open for inner in inside)
    return _Branch(
        layer, name, layer.path in faults or layer.path in also, leads_to_fault or not layer.path, inside
    )
