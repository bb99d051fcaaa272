"""Picks the operators that stand in for kernels, in the trace of a job that runs on CPUs."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence

_PRODUCT = re.compile(r"^aten::\w*(mm|_attention\w*|convolution(_backward)?)$")
_OPERATOR = re.compile(r"^aten::|^gloo:")
_COMPILED_GRAPH = re.compile(r"^## Call CompiledFxGraph")  # Its fused loops are no operators.


def find_work(spans: Sequence[tuple[float, float, str]]) -> Iterator[tuple[float, float, str]]:
    """Of one thread: each product, and the outermost of the operators that hold none."""
    spans = sorted(spans, key=lambda span: (span[0], -span[1]))
    products = [start for start, _, name in spans if _PRODUCT.match(name)]
    reached = 0.0
    for start, end, name in spans:
        if _COMPILED_GRAPH.match(name):
            yield start, end, "compiled graph"
        elif start >= reached and _OPERATOR.match(name):
            holds_product = bisect_left(products, start) < bisect_left(products, end)
            if _PRODUCT.match(name) or not holds_product:
                reached = end
                yield start, end, name
