"""transformers' Trainer, with an optimizer that the script makes before it."""

import parts
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

torch.manual_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 64}
model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=4))
tokens = parts.text(0)[0]
data = [{"input_ids": row, "labels": row} for row in tokens] * 10
arguments = TrainingArguments(
    "saved",
    max_steps=parts.STEPS,
    per_device_train_batch_size=parts.ROWS,
    gradient_accumulation_steps=2,
    eval_strategy="steps",
    eval_steps=2,
    save_steps=2,
    logging_steps=1,
    report_to=[],
    use_cpu=True,
)
optimizers = (torch.optim.AdamW(model.parameters()), None)
trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=data, optimizers=optimizers)
trainer.train()
parts.leave_result(
    [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
    lambda: parts.count_flops(lambda: model(tokens, labels=tokens).loss),
)
