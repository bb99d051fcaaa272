"""The explanation of a capture or a hang as one HTML page, with no script and nothing to load."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

from mfu_agent.text import printable
from mfu_agent.wording import explanation as wording
from mfu_agent.wording.explanation import GROUPS, Explanation, Table
from mfu_agent.wording.numbers import percent

_STYLES = (
    Path(__file__).parents[1] / "aggregator/http/page/style.css",
    Path(__file__).with_suffix(".css"),
)


def render_page(found: Explanation) -> str:
    against = found.get("against")
    notes = [*found["notes"], *(against["notes"] if against else ())]
    cards = [
        _card("Verdict", map(_loss, enumerate(found["verdict"], 1))),
        *map(_table, wording.word_comparison(found) if against else ()),
        _card("From the peak to the MFU", _waterfall(found)),
        _card("The ranks side by side", _ranks(found)),
        *map(_table, wording.word_details(found)),
        _card("What this trace can't tell", (f"<p>{_text(note)}</p>" for note in notes)),
    ]
    return _page(wording.word_headline(found), cards)


def render_hang(paragraphs: Sequence[str]) -> str:
    return _page(paragraphs[0], [_card("Verdict", (f"<p>{_text(p)}</p>" for p in paragraphs[1:]))])


def _page(headline: str, cards: list[str]) -> str:
    style = "".join(file.read_text(encoding="utf-8") for file in _STYLES)
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        '<meta http-equiv="Content-Security-Policy" content="default-src \'none\'; '
        "style-src 'unsafe-inline'\">\n"
        f"<title>mfu-agent explain</title>\n<style>{style}</style>\n"
        f"<header><h1>mfu-agent explain</h1></header>\n"
        f"<main><p>{_text(headline)}</p>\n{''.join(cards)}</main></html>\n"
    )


def _text(text: str) -> str:
    return escape(printable(text))


def _card(title: str, parts: Iterable[str]) -> str:
    body = "".join(parts)
    return body and f'<section class="card stack-up"><h2>{_text(title)}</h2>{body}</section>\n'


def _loss(numbered: tuple[int, Explanation]) -> str:
    place, item = numbered
    return (
        f'<div class="finding loss"><b>{place}. {_text(item["label"])}</b>'
        f"<span>{_text(item['advice'])}</span><small>costs {percent(item['cost'])}</small></div>"
    )


def _row(label: str, bars: str, value: str) -> str:
    return (
        f'<div class="row"><span>{label}</span><div class="track">{bars}</div><b>{value}</b></div>'
    )


def _bar(colour: str, start: float, ratio: float, title: str) -> str:
    place = f"left: {start:.2%}; width: {ratio:.2%}"
    return f'<i class="{colour}" style="{place}" title="{_text(title)}: {percent(ratio)}"></i>'


def _waterfall(found: Explanation) -> Iterable[str]:
    yield _row("The peak", _bar("peak", 0, 1, "The peak"), percent(1.0))
    for part, left in wording.word_waterfall(found):
        label = f"{GROUPS[part['group']]}: {part['label']}"
        colour = "useful" if part["name"] == "useful" else part["group"]
        bar = _bar(colour, left - part["ratio"], part["ratio"], label)
        yield _row(_text(label), bar, percent(part["ratio"]))


def _ranks(found: Explanation) -> Iterable[str]:
    key = (f'<span class="marked {group}">{label}</span>' for group, label in GROUPS.items())
    yield f'<div class="key">{"".join(key)}</div>'
    for rank in found["ranks"]:
        start, bars = 0.0, ""
        for group, ratio in reversed(wording.group_ratios(found, rank).items()):
            start, bars = start + ratio, bars + _bar(group, start, ratio, GROUPS[group])
        remark = "late" if rank["rank"] in found["late_ranks"] else ""
        yield _row(f"Rank {rank['rank']}", bars, remark)


def _table(table: Table) -> str:
    kinds = ["number" * heading.endswith(">") for heading in table.headings]

    def row(tag: str, cells: Iterable[str]) -> str:
        pairs = zip(kinds, cells, strict=True)
        return (
            f"<tr>{''.join(f'<{tag} class={k!r}>{_text(cell)}</{tag}>' for k, cell in pairs)}</tr>"
        )

    head = row("th", (heading.rstrip(">") for heading in table.headings))
    body = "".join(row("td", cells) for cells in table.rows)
    return _card(table.title, [f'<div class="scrolls"><table>{head}{body}</table></div>'])
