"""Writes numbers for people. Unknown is a dash, never 0."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from decimal import Decimal
from itertools import groupby
from typing import Any

UNKNOWN = "-"


def percent(ratio: float | None) -> str:
    """A ratio that would round to 0 keeps its first digit, unless it is a mere rounding error."""
    if ratio is None:
        return UNKNOWN
    return f"{Decimal(f'{ratio * 100:.1g}'):f}%" if 1e-8 < ratio < 0.0005 else f"{ratio:.1%}"


def word_mfu(figures: Mapping[str, Any]) -> str:
    """A lower bound stands in the place of an MFU, and says what it is."""
    bound, mfu = figures.get("mfu_at_least"), figures.get("mfu")
    if (bound or mfu or 0) > 1:  # A record of version 1 can hold such a figure.
        return "impossible"
    return percent(mfu) if bound is None else f"at least {percent(bound)}"


def amount(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def abbreviate(value: float) -> str:
    """Such as 1.25M."""
    value = float(f"{value:.3g}")
    for size, letter in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "K")):
        if value >= size:
            return f"{value / size:g}{letter}"
    return f"{value:g}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return UNKNOWN
    if 0 < seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms"
    if seconds < 120:
        return f"{seconds:.3g} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def word_hours(hours: float | None) -> str:
    if hours is None:
        return UNKNOWN
    return f"{hours:,.1f}" if hours >= 1 or not hours else f"{hours:.{2 if hours >= 0.1 else 4}f}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' if number != 1 else ''}"


def name_ranks(numbers: Iterable[int], most: int = 6) -> str:
    """Such as "rank 3" or "ranks 0-3, 8"."""
    ordered = sorted(numbers)
    # Consecutive numbers are all the same distance from their place in the list.
    consecutive = groupby(range(len(ordered)), key=lambda place: ordered[place] - place)
    spans = [[ordered[place] for place in places] for _, places in consecutive]
    text = ", ".join(f"{s[0]}-{s[-1]}" if len(s) > 1 else str(s[0]) for s in spans[:most])
    more = sum(map(len, spans[most:]))
    return f"rank{'s' if len(ordered) > 1 else ''} {text}{f' and {more} more' if more else ''}"
