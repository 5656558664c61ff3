"""The pieces that every view is made of."""

import json
from dataclasses import dataclass
from typing import NamedTuple

from tokroof.report.charts.base import Chart
from tokroof.report.document import Block, Document, Text
from tokroof.report.markup import Child, Html, blocks, copyable, explained, join, tag


@dataclass(frozen=True)
class View:
    """What a result shows above its document."""

    headline: str
    detail: str = ""
    body: Child = None
    has_tables: bool = False  # the body already shows the document's


def panel(title: str, caption: str, *content: Child, wide: bool = False) -> Html:
    """A titled box."""
    about = tag("p.caption", caption) if caption else None
    selector = "section.panel.wide" if wide else "section.panel"
    return explained(tag(selector, tag("h2", title), about, *content))


def plot(name: str, chart: Chart) -> Html:
    """A chart and its legend. By its name, the page redraws it in place."""
    figure = json.dumps({"data": chart.data, "layout": chart.layout}, allow_nan=False)
    entries = (
        tag("li", tag("span", key.glyph, style=f"color:{key.colour}", aria_hidden="true"), key.name)
        for key in chart.legend
    )
    return join(
        tag("ul.legend", entries) if chart.legend else None,
        tag("div.chart", data_name=name, data_figure=figure, role="img", aria_label=name),
    )


def chart_panel(title: str, caption: str, chart: Chart, *, wide: bool = False) -> Html:
    """A box with one chart."""
    return panel(title, caption, plot(title, chart), wide=wide)


def stat(label: str, value: str, small: str = "") -> Html:
    """A headline figure, with its range or its source under it."""
    return tag("div.stat", tag("dt", label), tag("dd", tag("b", value), tag("small", small)))


def stats(*figures: Child) -> Html:
    """Headline figures in a box of their own."""
    return explained(tag("section.panel.wide", tag("dl.stats", *figures)))


class Sections(NamedTuple):
    """A document's blocks, by where the page shows them."""

    content: list[Block]
    notes: list[Block]  # those at its foot
    warnings: list[Block]


def has_style(block: Block, style: str) -> bool:
    """Whether a block is a paragraph of this style."""
    return isinstance(block, Text) and block.style == style


def split(document: Document) -> Sections:
    """A document's content, the notes at its foot, and its warnings."""
    warnings = [block for block in document.blocks if has_style(block, "warning")]
    content = [block for block in document.blocks if not has_style(block, "warning")]
    notes: list[Block] = []
    while content and has_style(content[-1], "note"):
        notes.insert(0, content.pop())
    return Sections(content, notes, warnings)


def layout(view: View, document: Document, command: str | None) -> Html:
    """The answer, any warnings, the view, every table, and what was assumed."""
    content, notes, warnings = split(document)
    answer = (
        tag("p.inputs", document.title),
        tag("h1", view.headline),
        tag("p.detail", view.detail) if view.detail else None,
        blocks(warnings),
    )
    return join(
        explained(tag("header.answer.wide", answer)),
        view.body,
        command and panel("The same from a terminal", "", copyable(command), wide=True),
        None if view.has_tables else panel("All the figures", "", blocks(content), wide=True),
        panel("Assumptions and sources", "", blocks(notes), wide=True) if notes else None,
    )
