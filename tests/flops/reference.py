"""The independent count: FlopCounterMode on real transformers classes, with real CPU tensors."""

import re
import warnings
from dataclasses import dataclass

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode
from transformers.models.auto import modeling_auto

from mfu_agent.flops import Scores, StepCounter, breakdown, read_model

from .small_configs import small_config

SEQ_LEN = 23  # a prime that no size in a small config equals
KERNEL_DEPENDENT = ("ssm_scan", "convolution")
torch.set_num_threads(1)
aten = torch.ops.aten
transformers.logging.set_verbosity(50)


@dataclass
class Measured:
    flops: float
    mask_pairs: list  # for each attention, the pairs that got any probability


class MaskRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.pairs = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        is_softmax = func is aten._softmax.default and result.dim() > 2
        # A sink adds a column.
        if is_softmax and result.shape[-2:] in ((SEQ_LEN, SEQ_LEN), (SEQ_LEN, SEQ_LEN + 1)):
            first_head = result.reshape(-1, *result.shape[-2:])[0, :, :SEQ_LEN]
            self.pairs.append(int((first_head > 0).sum()))
        return result


class TextWithLogits(torch.nn.Module):
    """For the text part of a multimodal model, which has no class with a head of its own."""

    def __init__(self, config):
        super().__init__()
        self.config = config
        module = __import__(
            type(config).__module__.replace("configuration_", "modeling_"), fromlist=["*"]
        )
        self.text = getattr(module, type(config).__name__.replace("Config", "Model"))(config)
        self.lm_head = torch.nn.Linear(config.hidden_size, config.vocab_size)

    def forward(self, input_ids, **options):
        return (self.lm_head(self.text(input_ids=input_ids, **options)[0]),)


def build(config):
    options = {key: value for key, value in config.items() if key != "model_type"}
    made = transformers.AutoConfig.for_model(config["model_type"], **options)
    made._attn_implementation = made._experts_implementation = "eager"
    for names in (
        modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        {"mistral4": "Mistral4ForCausalLM"},
    ):
        if config["model_type"] in names:
            return getattr(transformers, names[config["model_type"]])(made).eval()
    return TextWithLogits(made).eval()


def run_step(model, backward=True):
    tokens = torch.arange(3, 3 + SEQ_LEN)[None]
    inputs = {"input_ids": tokens, "use_cache": False}
    if getattr(model.config, "is_encoder_decoder", False):
        inputs["decoder_input_ids"] = tokens
    output = model(**inputs)[0]
    if backward:
        output.sum().backward()


def measure(model):
    """One step. Scans and depthwise convolutions are left out, and experts that weren't chosen."""
    counter, masks = FlopCounterMode(display=False), MaskRecorder()
    left_out = []
    mixers = [module for module in model.modules() if _is_recurrent(module)]
    for mixer in mixers:
        mixer.register_forward_pre_hook(lambda *_: left_out.append(-_scan_flops(counter)))
        mixer.register_forward_hook(lambda *_: left_out.append(_scan_flops(counter)))
    with counter, masks:
        # The counter inflates a convolution's backward pass, so hybrids are counted forward.
        run_step(model, backward=not mixers)
    flops = (counter.get_total_flops() - sum(left_out)) * (3 if mixers else 1)
    for module in model.modules():
        if type(module).__name__ == "Llama4TextMoe":  # runs every expert on every token
            weights = sum(weight.numel() for weight in module.experts.parameters())
            flops -= 6 * SEQ_LEN * weights * (1 - module.top_k / module.num_experts)
    return Measured(flops, masks.pairs)


def _is_recurrent(module):
    convolves = any(isinstance(child, torch.nn.Conv1d) for child in module.children())
    return convolves or "Lightning" in type(module).__name__


def _scan_flops(counter):
    counts = counter.flop_counts["Global"]
    return counts.get(aten.bmm, 0) + counts.get(aten.convolution, 0)


def counted(shape):
    """What our count should have in common with `measure`."""
    flops = StepCounter(shape, "full").packed([SEQ_LEN]).model
    components = breakdown(shape, SEQ_LEN)
    flops -= SEQ_LEN * sum(components.get(name, 0) for name in KERNEL_DEPENDENT)
    scores = [part for part in shape.parts() if isinstance(part, Scores)]
    pairs = [part.mask.pairs(SEQ_LEN) for part in scores if part.component == "attention_scores"]
    return Measured(flops, pairs)


def compare(model_type, rng):
    """A random config that transformers can run, with its measurement and our count."""
    for _ in range(40):
        config = small_config(model_type, rng)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                model = build(config)
                truth = measure(model)
        except Exception as error:
            failure = error
            continue
        try:
            from_dict, from_object = read_model(config), read_model(model.config)
        except ValueError as error:
            if not re.search("with .*=.* are not modelled", str(error)):
                raise ValueError(f"{error} {config}") from error
            failure = error
            continue
        return config, truth, counted(from_dict), counted(from_object)
    raise AssertionError(f"No random {model_type} config ran: {failure!r}")
