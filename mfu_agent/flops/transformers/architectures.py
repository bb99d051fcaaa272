"""Tells which head a model has from the class name in its config's `architectures`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

_CLASSIFIER = re.compile(
    "Classification|QuestionAnswering|MultipleChoice|RewardModel|NextSentencePrediction"
    "|ElectraForPreTraining"
)
_HEAD = re.compile("For[A-Z]|LMHead|DoubleHeads|MTModel")
_ONE_HALF = re.compile("EncoderModel|ForCausalLM|ForTokenClassification|EncoderFor")


def saved_class(config: Mapping[str, Any]) -> str:
    names = config.get("architectures")
    return str(names[0] if isinstance(names, (list, tuple)) and names else names or "")


def is_headless(class_name: str) -> bool:
    return class_name.endswith("Model") and not _HEAD.search(class_name)


def lacks_logits(class_name: str, *, is_encoder: bool) -> bool:
    """An encoder saved with no head is trained so. A decoder is usually given a head again."""
    return bool(_CLASSIFIER.search(class_name)) or (is_encoder and is_headless(class_name))


def is_one_half(class_name: str) -> bool:
    """Whether a class of an encoder-decoder family holds its encoder or its decoder alone."""
    return bool(_ONE_HALF.search(class_name))
