"""TRL's real trainers, against counts by hand of the batches that their models took."""

import importlib.util
import sys
import uuid

import pytest
import tokenizers
import torch
import transformers

from mfu_agent.integrations.transformers import MFUCallback
from tests.counting.loops import VOCABULARY, llama, llama_flops
from tests.support.programs import ROOT, missing

pytestmark = pytest.mark.slow


@pytest.fixture
def train(reported, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(ROOT / ".cache/trl")])
    for name in ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("MFU_AGENT_ATTENTION", "mask")
    if importlib.util.find_spec("trl") is None:
        missing("TRL is not installed (`make test-slow` installs it)")
    datasets, trl = map(importlib.import_module, ("datasets", "trl"))
    # dill can't pickle the tables of every pyarrow, and nothing here is cached.
    monkeypatch.setattr(datasets.fingerprint.Hasher, "hash", lambda *_: uuid.uuid4().hex)

    def train(kind, rows, settings, **more):
        """Returns the lengths of the rows that the model was trained on, and their padded size."""
        quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
        fixed = {"max_steps": 4, "per_device_train_batch_size": 2, "bf16": False}
        losses = []
        for callbacks in ([], [MFUCallback()]):
            torch.manual_seed(0)
            model, masks = llama(), []
            model.register_forward_pre_hook(
                lambda _, args, kwargs, masks=masks: (
                    masks.append(kwargs["attention_mask"]) if torch.is_grad_enabled() else None
                ),
                with_kwargs=True,
            )
            trainer = getattr(trl, f"{kind}Trainer")(
                model=model,
                args=getattr(trl, f"{kind}Config")(str(tmp_path), **quiet, **fixed, **settings),
                train_dataset=datasets.Dataset.from_list(rows),
                processing_class=tokenizer(),
                callbacks=callbacks,
                **{name: make() for name, make in more.items()},
            )
            losses.append(trainer.train().training_loss)
        assert losses[0] == losses[1]
        lengths = [length for mask in masks for length in mask.sum(1).tolist()]
        assert reported.totals.steps == 4
        assert reported.totals.tokens == sum(mask.numel() for mask in masks)
        assert reported.real_tokens == pytest.approx(sum(lengths))
        return lengths

    return train


def tokenizer():
    names = ["<pad>", "<eos>", "<unk>", *(f"w{i}" for i in range(3, VOCABULARY))]
    model = tokenizers.models.WordLevel({name: i for i, name in enumerate(names)}, "<unk>")
    core = tokenizers.Tokenizer(model)
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<eos>"
    )


def words(count):
    return "".join(f" w{5 + i}" for i in range(count))


@pytest.mark.parametrize("drops_unlabelled", [False, True])
def test_sft_counts_the_head_on_the_tokens_that_reach_it(
    reported, train, monkeypatch, drops_unlabelled
):
    # TRL drops the tokens without labels only on a GPU.
    monkeypatch.setattr("trl.trainer.utils._use_triton", lambda device: drops_unlabelled)
    rows = [
        {"input_ids": [7] * (prompt + 4), "completion_mask": [0] * prompt + [1] * 4}
        for prompt in range(20, 44, 3)
    ]
    lengths = train("SFT", rows, {"completion_only_loss": True})
    expected = llama_flops(lengths, head_tokens=8 * 4 if drops_unlabelled else None)
    assert reported.flops == pytest.approx(expected, rel=0.01)
    assert reported.workload.recomputed_linear_ratio > 0.2  # TRL checkpoints by default.


def test_dpo_counts_the_reference_models_forward_pass(reported, train):
    rows = [
        {"prompt": words(20), "chosen": words(n) + " ", "rejected": words(30 - n) + " "}
        for n in range(5, 21, 2)
    ]
    lengths = train("DPO", rows, {}, ref_model=llama)
    assert reported.flops == pytest.approx(llama_flops(lengths) * 4 / 3, rel=0.01)


def test_grpo_counts_its_training_passes_and_names_generation(reported, train):
    def reward(completions, **_):
        return [float(len(text)) for text in completions]

    rows = [{"prompt": words(n)} for n in range(30, 38)]
    settings = {"num_generations": 2, "max_completion_length": 6}
    lengths = train("GRPO", rows, settings, reward_funcs=lambda: reward)
    assert reported.flops == pytest.approx(llama_flops(lengths), rel=0.01)
    assert reported.phases.keys() == {"generation"}
    assert not hasattr(transformers.GenerationMixin.generate, "_mfu_agent_wrapper")
