"""TRL's SFT, DPO and GRPO. The result has the masks of the batches that the model trained on."""

import uuid

import datasets
import parts
import tokenizers
import torch
import transformers
import trl
from parts import OPTIONS
from trl import DPOTrainer, GRPOTrainer, SFTTrainer

from tests.counting.transformers_models import VOCABULARY, llama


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


def reward(completions, **_):
    return [float(len(text)) for text in completions]


def note_mask(_model, _args, kwargs):
    if torch.is_grad_enabled():
        masks.append(kwargs["attention_mask"].tolist())


# dill can't pickle the tables of every pyarrow, and nothing here is cached.
datasets.fingerprint.Hasher.hash = lambda *_: uuid.uuid4().hex
parts.branch()
torch.manual_seed(0)
model, masks = llama(), []
model.register_forward_pre_hook(note_mask, with_kwargs=True)
settings = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
settings |= {"max_steps": 4, "per_device_train_batch_size": 2, "bf16": False, "logging_steps": 1}
if "dpo" in OPTIONS:
    kind, more = DPOTrainer, {"args": trl.DPOConfig(**settings), "ref_model": llama()}
    rows = [
        {"prompt": words(20), "chosen": words(n) + " ", "rejected": words(30 - n) + " "}
        for n in range(5, 21, 2)
    ]
elif "grpo" in OPTIONS:
    arguments = trl.GRPOConfig(**settings, num_generations=2, max_completion_length=6)
    kind, more = GRPOTrainer, {"args": arguments, "reward_funcs": reward}
    rows = [{"prompt": words(n)} for n in range(30, 38)]
else:
    # TRL keeps the tokens without labels from the head only on a GPU.
    trl.trainer.utils._use_triton = lambda device: "sft_labelled" in OPTIONS
    kind, more = SFTTrainer, {"args": trl.SFTConfig(**settings, completion_only_loss=True)}
    rows = [
        {"input_ids": [7] * (prompt + 4), "completion_mask": [0] * prompt + [1] * 4}
        for prompt in range(20, 44, 3)
    ]
data = datasets.Dataset.from_list(rows)
trainer = kind(model=model, train_dataset=data, processing_class=tokenizer(), **more)
trainer.train()
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
parts.leave_result(losses, masks=masks)
