"""Words the explanation of a capture as tables, for the terminal and for the page."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from mfu_agent.wording.numbers import UNKNOWN, abbreviate, amount, count, duration, percent

Explanation = Mapping[str, Any]
GROUPS = {
    "idle": "Idle",
    "communication": "Communication",
    "kernels": "Other work",
    "products": "Products",
}
LEAST_RATIO = 0.0005
_MOST_RANKS = 16
_PARTS = {"memory_bound": "memory-bound", "other_kernels": "unknown"}


class Table(NamedTuple):
    title: str
    headings: tuple[str, ...]  # One that ends in ">" is of numbers.
    rows: list[tuple[str, ...]]


def word_headline(found: Explanation) -> str:
    ranks = count(len(found["ranks"]), "rank") + (f" on {found['gpu']}" if found["gpu"] else "")
    period = duration(found["period_seconds"])
    if found["steps"]:
        period = f"{count(found['steps'], 'step')} of {duration(found['step_seconds'])}"
    parts = {part["name"]: part["ratio"] for part in found["account"]}
    line = f"{ranks}{', under ' + found['framework'] if found['framework'] else ''}: {period}."
    if not parts["useful"]:
        return f"{line} Products take {percent(parts['unrated'])} of the time."
    most = parts["useful"] + parts["unrated"]
    span = percent(parts["useful"]) + (f" to {percent(most)}" if parts["unrated"] >= 0.005 else "")
    return f"{line} The products reach {span} of the peak, which is MFU with any recomputation."


def word_waterfall(found: Explanation) -> list[tuple[Mapping[str, Any], float]]:
    """Each part that is worth showing, with what is left of the peak before it."""
    left, rows = 1.0, []
    for part in found["account"]:
        if part["ratio"] >= LEAST_RATIO:
            rows.append((part, left))
        left -= part["ratio"]
    return rows


def word_account(found: Explanation) -> Table:
    rows = [
        (GROUPS[p["group"]], p["label"], percent(p["ratio"]), percent(left - p["ratio"]))
        for p, left in word_waterfall(found)
    ]
    rows[-1] = (*rows[-1][:3], "")
    return Table("From the peak to the MFU", ("", "", "takes>", "leaves>"), list(rows))


def word_details(found: Explanation) -> Iterator[Table]:
    tables = (_products, _shapes, _kernels, _communication, _idle, _ranks)
    return (table for word in tables if (table := word(found)).rows)


def word_comparison(found: Explanation) -> Iterator[Table]:
    against, step = found["against"], found["step_seconds"]
    title = "Against the other capture, by shares, since one of them has no steps"
    if (gain := against["gain"]) is not None:
        how = f"{abs(gain):.1%} {'shorter' if gain >= 0 else 'longer'}"
        steps = f"{duration(against['step_seconds'])} became {duration(step)}"
        title = f"Against the other capture: a step of {steps}, {how}"

    def size(ratio: float, seconds: float) -> str:
        return percent(ratio) if gain is None else duration(ratio * seconds)

    rows: list[tuple[str, ...]] = [
        (
            GROUPS[part["group"]],
            part["label"],
            size(part["ratio"], against["step_seconds"]),
            size(part["ratio_after"], step),
            f"{part['gain']:+.1%}",
        )
        for part in against["parts"]
        if max(part["ratio"], part["ratio_after"]) >= LEAST_RATIO
    ]
    yield Table(title, ("", "", "before>", "now>", "gained>"), rows)
    rows = [(p["label"], percent(p["cost"]), f"{p['gain']:+.1%}") for p in against["promises"]]
    if rows:
        yield Table("What its verdict promised", ("", "promised>", "gained>"), rows)


def _shown(rows: list[Any]) -> list[Any]:
    return [row for row in rows if row["ratio"] >= LEAST_RATIO]


def _rate(row: Mapping[str, Any]) -> tuple[str, ...]:
    precision = (row["precision"] or "not told").replace("fp", "FP").replace("bf", "BF")
    rates = amount(row["tflops"]), percent(row["peak_ratio"])
    return precision.replace("tf", "TF"), percent(row["ratio"]), *rates


def _products(found: Explanation) -> Table:
    rows = [
        (row["kind"], *_rate(row), f"{row['rated_ratio'] / row['ratio']:.0%}")
        for row in _shown(found["products"])
    ]
    return Table("Products", ("", "", "time>", "TFLOP/s>", "of peak>", "with shapes>"), rows)


def _shapes(found: Explanation) -> Table:
    rows = [
        (row["shape"], *_rate(row), percent(row["lost_ratio"]), row["reason"] or "")
        for row in found["shapes"]
        if row["lost_ratio"] >= LEAST_RATIO
    ]
    return Table("The worst matmuls", ("", "", "time>", "TFLOP/s>", "of peak>", "loses>", ""), rows)


def _kernels(found: Explanation) -> Table:
    rows: list[tuple[str, ...]] = [
        (_PARTS.get(row["part"], row["part"]), percent(row["ratio"]), row["name"])
        for row in _shown(found["kernels"])
    ]
    return Table("The largest other kernels", ("", "time>", ""), rows)


def _communication(found: Explanation) -> Table:
    rows = []
    for row in _shown(found["communication"]):
        bandwidth, size = row["bus_bytes_per_second"], row["mean_bytes"]
        bound = "at least " if row["moving_ratio"] is None else ""
        rows.append(
            (
                row["group"] or UNKNOWN,
                row["kind"] + " (the bubble)" * row["is_bubble"],
                amount(row["calls_per_step"]),
                f"{abbreviate(size)}B" if size else UNKNOWN,
                *map(percent, (row["ratio"], row["moving_ratio"], row["waiting_ratio"])),
                f"{bound}{amount(bandwidth / 1e9)}" if bandwidth else UNKNOWN,
            )
        )
    headings = ("group", "", "a step>", "each>", "time>", "moving>", "waiting>", "bus GB/s>")
    return Table("Exposed communication", headings, list(rows))


def _idle(found: Explanation) -> Table:
    labels = {part["name"]: part["label"] for part in found["account"]}
    rows: list[tuple[str, ...]] = [
        (labels[row["cause"]], percent(row["ratio"]), row["where"]) for row in _shown(found["idle"])
    ]
    return Table("Where the host was while the GPU idled", ("", "time>", ""), rows)


def group_ratios(found: Explanation, rank: Mapping[str, Any]) -> dict[str, float]:
    ratios = dict.fromkeys(GROUPS, 0.0)
    for part in found["account"]:
        ratios[part["group"]] += rank["ratios"][part["name"]]
    return ratios


def _ranks(found: Explanation) -> Table:
    """Those with the least communication come first, since the others wait for them."""
    ranks = sorted(found["ranks"], key=lambda rank: group_ratios(found, rank)["communication"])
    rows = [
        (
            str(rank["rank"]),
            *map(percent, group_ratios(found, rank).values()),
            "late" if rank["rank"] in found["late_ranks"] else "",
        )
        for rank in ranks[:_MOST_RANKS]
    ]
    title = "Ranks"
    if len(ranks) > _MOST_RANKS:
        title += f", the {_MOST_RANKS} with the least communication"
    headings = ("rank>", *(f"{label.lower()}>" for label in GROUPS.values()), "")
    return Table(title, headings, list(rows) if len(rows) > 1 else [])
