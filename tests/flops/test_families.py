"""Random small configs of each family, against FlopCounterMode on the real model."""

import json
import random
from pathlib import Path

import pytest
import transformers

from benchmarks.flops_defaults import table
from mfu_agent.flops import StepCounter, read_model
from mfu_agent.flops.transformers.families import FAMILIES
from mfu_agent.flops.transformers.family_keys import transformers_defaults

from .reference import compare

# One of each kind of row.
QUICK = (
    *("llama", "gpt2", "falcon", "opt", "qwen2", "gemma3_text", "qwen2_moe", "gpt_oss"),
    *("llama4_text", "deepseek_v3", "nemotron_h", "qwen3_next", "lfm2", "modernbert", "t5"),
)


def check(model_type, seeds):
    for seed in seeds:
        config, truth, from_dict, from_object = compare(
            model_type, random.Random(f"{model_type}{seed}")
        )
        for counted in (from_dict, from_object):
            assert counted.flops == pytest.approx(truth.flops, rel=1e-9), config
            assert counted.mask_pairs == truth.mask_pairs, config


@pytest.mark.parametrize("model_type", QUICK)
def test_random_configs_match_the_real_model(model_type):
    check(model_type, [0])


@pytest.mark.slow
@pytest.mark.parametrize("model_type", FAMILIES)
def test_random_configs_of_every_family_match_the_real_model(model_type):
    check(model_type, range(5))


def test_the_docs_say_how_many_families_there_are():
    docs = (Path(__file__).parents[2] / "docs" / "calculator.md").read_text()
    assert f"[{len(FAMILIES)} transformers families]" in docs


@pytest.mark.slow
def test_the_stored_defaults_are_transformers_own():
    assert json.loads(json.dumps(table())) == transformers_defaults()


@pytest.mark.slow
@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_text_section_with_no_keys_reads_as_transformers_fills_it(model_type):
    def flops(source):
        try:
            return StepCounter(read_model(source)).per_token(20_000)
        except ValueError:  # a few classes have no usable default for some size
            return None

    bare = flops({"model_type": "any", "text_config": {"model_type": model_type}})
    assert bare in (None, flops(transformers.AutoConfig.for_model(model_type)))
