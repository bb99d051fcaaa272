"""Builds a transformers model with fake weights and runs one sequence through it."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers

from mfu_agent.calculator.tracing.assembly import assemble
from mfu_agent.calculator.tracing.labels import Labelled, Labeller, TokenLoopError
from mfu_agent.flops import Mask, ModelShape, UnsupportedModelError
from mfu_agent.flops.keys import Keys, shown
from mfu_agent.flops.shape import TEXT_ONLY_NOTE
from mfu_agent.flops.transformers.architectures import is_one_half, lacks_logits, saved_class
from mfu_agent.flops.transformers.family_keys import ESSENTIAL
from mfu_agent.torch_access.dispatch_mode import OperatorWatch
from mfu_agent.torch_access.fake_tensors import FAKE_LOGGER, make_fake

_MAX_LENGTH = 8192  # Masks are real tensors, whose memory grows with the length squared.
_LOOP_LENGTH = 32  # for a model that runs token by token
_WINDOW_KEY = re.compile(r"window|attention_chunk|local_att|span")
_NUMBER = re.compile(r"\s*-?\d+(\.\d*)?([eE][-+]?\d+)?\s*")


def trace_shape(
    source: Any,
    seq_len: int,
    attention: str,
    *,
    model_class: Any = None,
    trust_remote_code: bool = False,
) -> ModelShape:
    """The shape of a config's model, good for sequences of up to `seq_len` under `attention`.

    Raises UnsupportedModelError with a reason that completes "it can't be traced: ...".
    """
    with _silenced_logs(), torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        config = _config_object(source)
        text = config.get_text_config()
        is_part = text is not config and not config.is_encoder_decoder
        stands_alone = is_part and type(text) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        model_class = None if stands_alone else model_class or _saved_class(config)
        limit = getattr(text, "max_position_embeddings", None)
        for longest in (_MAX_LENGTH, _LOOP_LENGTH):
            try:
                model, is_causal = _fake_model(
                    text if stands_alone else config, model_class, trust_remote_code
                )
                length = _trace_length(model, min(seq_len, longest), limit)
                products = _run(model, length)
                break
            except TokenLoopError:
                continue
            except UnsupportedModelError:
                raise
            except Exception as error:  # the model's own code, which can raise anything
                raise UnsupportedModelError(_failure(error)) from None
        if attention == "mask":
            _refuse_unseen_windows(text.to_dict(), length, seq_len)
        hidden_mask = _hidden_mask(text.to_dict(), seq_len, attention) if is_causal else None
        for product in products:
            if product.mask is None:
                product.mask = hidden_mask
            elif is_causal and not product.mask.causal:
                product.mask = None  # A decoder has a mask, so the trace must have missed it.
        shape = assemble(config.model_type, model, products, length, attention)
    return dataclasses.replace(shape, notes=shape.notes + ((TEXT_ONLY_NOTE,) if is_part else ()))


def _saved_class(config: Any) -> Any:
    """The class in `architectures`, if it lacks the logits or half of an encoder-decoder."""
    name = saved_class(vars(config))
    has_halves = type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not has_halves
    if not (lacks_logits(name, is_encoder=is_encoder) or (has_halves and is_one_half(name))):
        return None
    found = getattr(transformers, name, None)
    if getattr(found, "config_class", None) is not type(config):
        raise UnsupportedModelError(f"transformers has no {shown(name)} for this config")
    return found


def _run(model: Any, length: int) -> list[Labelled]:
    inputs = {"input_ids": torch.full((1, length), 7), "use_cache": False}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    # No backward pass runs, so nothing is kept for one: real masks would add up to gigabytes.
    save_nothing = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: None)
    labeller = Labeller(model, length, allow_loops=length <= _LOOP_LENGTH)
    watch = OperatorWatch(labeller)
    try:
        with torch.enable_grad(), save_nothing:
            output = model(**inputs)[0]
    finally:
        watch.stop()
        if labeller.refusal or watch.was_cut_short:
            raise UnsupportedModelError(labeller.refusal or "the observation was cut short")
    labeller.drop_unreached_gradients(output)
    return labeller.labelled


@contextlib.contextmanager
def _silenced_logs() -> Iterator[None]:
    loggers = list(map(logging.getLogger, ("transformers", FAKE_LOGGER)))
    levels = [logger.level for logger in loggers]
    try:
        for logger in loggers:
            logger.setLevel(logging.CRITICAL)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


def _config_object(source: Any) -> Any:
    """Makes a new config object, since building a model changes its config."""
    if not isinstance(source, Mapping):
        return type(source).from_dict(source.to_dict())
    model_type = source["model_type"]
    if model_type not in transformers.CONFIG_MAPPING:
        remote = (
            ", and its own code runs only with trust_remote_code" if "auto_map" in source else ""
        )
        version = transformers.__version__
        raise UnsupportedModelError(f"transformers {version} has no such model{remote}")
    config_class = transformers.CONFIG_MAPPING[model_type]
    keys = Keys(source)
    for key in ESSENTIAL:
        if isinstance(vars(config_class).get(key), int) and not keys.is_list(key):
            keys.layer_count(key) if "layers" in key else keys.size(key)
    stated = _with_numbers({key: value for key, value in source.items() if key != "model_type"})
    try:
        try:
            return config_class(**stated)
        except Exception:  # The class may reject null for an optional key.
            return config_class(**{key: x for key, x in stated.items() if x is not None})
    except Exception as error:
        reason = " ".join(str(error).split())[:300]
        raise ValueError(f"transformers rejects this {model_type} config: {reason}") from None


def _with_numbers(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {k: v if "label" in str(k) else _with_numbers(v) for k, v in value.items()}
    if isinstance(value, list):
        return [_with_numbers(item) for item in value]
    if isinstance(value, str) and _NUMBER.fullmatch(value):
        return int(value) if value.strip().lstrip("-").isdigit() else float(value)
    return value


def _fake_model(config: Any, model_class: Any, trust_remote_code: bool) -> tuple[Any, bool]:
    """The model, and whether it is a plain decoder."""
    config._attn_implementation = "eager"
    names = ["AutoModelForMaskedLM", "AutoModelForCausalLM", "AutoModelForImageTextToText"]
    if config.is_encoder_decoder:
        names = ["AutoModelForSeq2SeqLM"]
    elif getattr(config, "is_decoder", False):
        names = names[1:]
    elif model_class and type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
        names.append("AutoModelForSeq2SeqLM")  # an encoder, saved without its decoder
    remote = (getattr(config, "auto_map", None) or {}) if trust_remote_code else {}
    for name in names:
        auto: Any = getattr(transformers, name, None)
        if auto is not None and (type(config) in auto._model_mapping or name in remote):
            break
    else:
        if model_class is None:
            raise UnsupportedModelError("transformers has no language model for it")
    with torch.device("meta"):
        if model_class is None:
            model = auto.from_config(config, trust_remote_code=trust_remote_code)
        else:
            model = model_class(config)
    make_fake(model)
    for module in model.modules():
        if hasattr(getattr(module, "config", None), "_experts_implementation"):
            module.config._experts_implementation = "batched_mm"  # no shape depends on the routing
    is_causal = name not in ("AutoModelForMaskedLM", "AutoModelForSeq2SeqLM")
    text = config.get_text_config()
    is_two_way = getattr(text, "use_bidirectional_attention", None) in (True, "all")
    return model.eval(), is_causal and getattr(text, "is_causal", True) and not is_two_way


def _hidden_mask(config: Mapping[str, Any], seq_len: int, attention: str) -> Mask | None:
    """The mask to assume for a decoder whose mask depends on the weights. None if unsure."""
    top_k = config.get("index_topk") or config.get("indexer_budget")
    if attention != "mask" or (top_k and seq_len <= top_k):
        return Mask()
    counts_tokens = config.get("index_topk") and not any("compress" in key for key in config)
    return Mask(window=top_k) if counts_tokens else None


def _trace_length(model: Any, longest: int, limit: object) -> int:
    """Picks a prime length, so that no other dimension can be mistaken for the sequence's."""
    taken = {size for weight in model.parameters() for size in weight.shape}
    if isinstance(limit, int) and limit > 16:
        longest = min(longest, limit - 2)  # some models number positions from 2
    return next(
        length
        for length in range(longest, 1, -1)
        if length not in taken and all(length % factor for factor in range(2, length))
    )


def _refuse_unseen_windows(config: Mapping[str, Any], length: int, seq_len: int) -> None:
    for key, value in config.items():
        if _WINDOW_KEY.search(key) and isinstance(value, int) and length <= value < seq_len:
            raise UnsupportedModelError(
                f"{key}={value} is longer than a trace can see, "
                "so only attention='half' or 'full' can be counted"
            )


def _failure(error: Exception) -> str:
    if type(error).__name__ in ("DataDependentOutputException", "DynamicOutputShapeException"):
        return "what it runs depends on its weights' values"
    first_line = (str(error).strip().splitlines() or [""])[0]
    return f"it fails on fake tensors with {type(error).__name__}: {shown(first_line)}"
