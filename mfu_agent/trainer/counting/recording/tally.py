"""Sums a recorded step's products by what they grow with: tokens, targets, or pairs of those."""

from __future__ import annotations

import re
from collections import defaultdict
from math import prod
from typing import NamedTuple

from mfu_agent.flops import Mask
from mfu_agent.trainer.counting.calls import Call
from mfu_agent.trainer.counting.recording.operators import Operator, Shape, Trace
from mfu_agent.trainer.counting.recording.products import Product
from mfu_agent.trainer.counting.weights import WeightShapes, matrices_in

_SOFTMAX = re.compile("aten::_softmax")
_ATTENTION = re.compile("aten::scaled_dot_product_attention")
_TRIANGLE = re.compile("aten::(tril|triu)_?")
_MASKING = re.compile("aten::masked_fill_?")


class Term(NamedTuple):
    """A kind of work. A stream is "tokens", "targets", "either" of those, or "" for any other."""

    stream: str  # The rows of a product with a weight, or attention's queries.
    keys: str | None = None  # Attention's keys. None for a product with a weight.
    mask: str = ""  # "causal", "unread" for one that was given as a tensor, or "" for none.
    is_recomputed: bool = False


Tally = dict[Term, float]  # FLOPs as they ran: with padding, and with every query-key pair.


class Tallier:
    """Classifies the products of one recording."""

    def __init__(
        self, trace: Trace, calls: list[Call], weights: WeightShapes, attention: str
    ) -> None:
        self._weights, self._attention = weights, attention
        self._widths: dict[int, str] = {}
        self._rows: dict[int, str] = {}
        for stream in ("tokens", "targets"):
            for one in filter(None, (getattr(call, stream) for call in calls)):
                for table, size in ((self._widths, one.width), (self._rows, one.tokens)):
                    table[size] = stream if table.get(size, stream) == stream else "either"
                self._rows.setdefault(one.tokens - one.rows, stream)  # Shifted, for the loss.
        softmaxes = (operator.shapes[0] for operator in trace.find(_SOFTMAX))
        self._softmaxes = {(prod(s[:-2]), s[-2], s[-1]) for s in softmaxes if len(s) > 2}
        self._masks = _masks_by_size(trace.find(_ATTENTION))
        self._masked = {tuple(op.shapes[0][-2:]) for op in trace.find(_MASKING)}
        self._is_causal = weights.declares_causal or any(
            not any(_ATTENTION.fullmatch(name) for _, name in operator.ancestors())
            for operator in trace.find(_TRIANGLE)
        )
        self._has_targets = any(call.targets for call in calls)

    def tally(self, products: list[Product], head_shards: int) -> Tally:
        """`head_shards` is the number of ranks that attention's heads are split among."""
        tally: Tally = defaultdict(float)
        for product in products:
            is_recomputed, pair = product.role == "recomputed", self._pair(product)
            if pair is None:
                tally[Term(self._stream(product), None, "", is_recomputed)] += product.flops
                continue
            flops = product.flops * (1 if product.is_distributed else head_shards)
            queries, keys = (self._widths.get(size, "") for size in pair)
            for mask, share in self._mask_shares(product, pair, queries).items():
                if mask == "causal" and not (queries and keys):
                    mask, share = "", share * _causal_share(pair, self._attention)
                tally[Term(queries, keys, mask, is_recomputed)] += flops * share
        return dict(tally)

    def _pair(self, product: Product) -> Shape | None:
        """The numbers of queries and keys, if the product is one of attention's."""
        if product.kind == "attention":
            return product.sizes
        if product.kind != "batched":
            return None
        rows, inner, columns = product.sizes
        pairs = ((rows, columns), (rows, inner), (inner, rows), (columns, rows), (inner, columns))
        found = next((pair for pair in pairs if (product.batch, *pair) in self._softmaxes), None)
        if found or matrices_in(product.sizes) & self._weights.stacks:
            return found
        # A compiler fuses the softmax away, and an attention sink makes it one column wider.
        return next((pair for pair in pairs if set(pair) <= self._widths.keys()), None)

    def _stream(self, product: Product) -> str:
        if len(product.sizes) != 3 or product.kind == "convolution":
            return self._rows.get(product.sizes[0], "") if product.kind == "recurrent" else ""
        rows, inner, columns = product.sizes
        if matrices_in(product.sizes) & self._weights.experts and self._rows:
            return "tokens"
        # A weight's gradient sums over the tokens, so it has them as its inner size.
        sizes = [rows * product.batch, product.batch]
        if product.role == "backward" and tuple(sorted((rows, columns))) in self._weights.matrices:
            is_also_weight = tuple(sorted((inner, columns))) in self._weights.matrices
            sizes = [inner, *sizes] if is_also_weight else [inner]
        return next((self._rows[size] for size in sizes if size > 1 and size in self._rows), "")

    def _mask_shares(self, product: Product, pair: Shape, stream: str) -> dict[str, float]:
        if product.kind == "attention":
            shares = {"causal" if product.is_causal else "unread" * product.has_mask: 1.0}
        else:
            is_masked = bool(stream) or pair in self._masked
            shares = dict(self._masks.get(pair) or {"unread" * is_masked: 1.0})
        if "unread" in shares and pair[0] == pair[1]:
            is_decoder = stream == "targets" if self._has_targets else self._is_causal
            if is_decoder and (stream or not self._widths):
                shares["causal"] = shares.get("causal", 0.0) + shares.pop("unread")
        return shares


def _masks_by_size(operators: list[Operator]) -> dict[Shape, dict[str, float]]:
    """The masks of attention calls that ran as plain products, by their queries and keys."""
    counts: dict[Shape, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for operator in operators:
        query, key = operator.shapes[:2]
        has_mask = bool(operator.shapes[3])
        mask = "causal" if operator.argument("is_causal") else "unread" * has_mask
        counts[query[-2], key[-2]][mask] += prod(query)
    return {
        pair: {mask: count / sum(masks.values()) for mask, count in masks.items()}
        for pair, masks in counts.items()
    }


def _causal_share(pair: Shape, attention: str) -> float:
    queries, keys = pair
    if attention != "mask":
        return 0.5 if attention == "half" else 1.0
    return Mask(window=keys).pairs(queries) / (queries * keys)
