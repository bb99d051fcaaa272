"""Steps that are like the one before them are counted in a shorter way, to the same figures."""

import random

import pytest
import torch
import transformers

import mfu_agent
from mfu_agent.integrations.transformers import MFUCallback
from mfu_agent.trainer.work.call_counter import WatchedCounter
from mfu_agent.trainer.work.watching import watcher
from tests.counting.loops import HIDDEN, LAYERS, MLP, VOCABULARY, ids, llama_flops, train
from tests.counting.transformers_models import llama

STEPS = 30


@pytest.fixture(autouse=True)
def causal_attention(reported, monkeypatch):
    monkeypatch.setenv("MFU_AGENT_ATTENTION", "mask")


@pytest.fixture
def full_counts(monkeypatch):
    """The steps that were counted the long way."""
    steps, count = [], WatchedCounter.count
    monkeypatch.setattr(WatchedCounter, "count", lambda *a: (steps.append(a[1]), count(*a))[1])
    monkeypatch.setattr("mfu_agent.trainer.steps.step_queue.INSPECTION_SECONDS", 3600)
    return steps


def padded(lengths, width=20):
    tokens, mask = ids(len(lengths), width), torch.arange(width) < torch.tensor(lengths)[:, None]
    return {"input_ids": tokens, "labels": tokens, "attention_mask": mask.long()}


def draw_lengths(batches):
    generator = random.Random(0)
    return [[generator.randint(4, 19) for _ in range(3)] for _ in range(batches)]


def total(lengths):
    return sum(map(llama_flops, lengths))


@pytest.mark.parametrize("replicas", [1, 4])
def test_each_steps_own_padding_counts(reported, full_counts, monkeypatch, replicas):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", str(replicas))
    model, lengths = llama(), draw_lengths(2 * STEPS)
    mfu_agent.init(model)
    batches = list(map(padded, lengths))
    train(model, [batches[at : at + 2] for at in range(0, len(batches), 2)])
    assert reported.flops == replicas * total(lengths)
    assert reported.real_tokens == pytest.approx(replicas * sum(map(sum, lengths)))
    assert len(full_counts) < 10


def test_a_batch_that_has_no_mask_is_not_taken_for_one_that_had(reported):
    model, lengths = llama(), draw_lengths(STEPS)
    batches = list(map(padded, lengths))
    for number in (12, 20, 21, 22):
        del batches[number]["attention_mask"]
        lengths[number] = [20] * 3
    mfu_agent.init(model)
    train(model, batches)
    assert reported.flops == total(lengths)


def test_a_sliding_window_limits_each_documents_pairs(reported):
    sizes = {"hidden_size": HIDDEN, "intermediate_size": MLP, "vocab_size": VOCABULARY}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "sliding_window": 8}
    config = transformers.MistralConfig(num_hidden_layers=LAYERS, use_cache=False, **sizes, **heads)
    model, lengths = transformers.MistralForCausalLM(config), draw_lengths(STEPS)
    mfu_agent.init(model)
    train(model, map(padded, lengths))
    pairs = sum(min(place + 1, 8) for batch in lengths for n in batch for place in range(n))
    assert reported.totals.score_flops == pairs * 3 * 4 * HIDDEN * LAYERS


def test_a_freeze_after_many_equal_steps_counts_from_that_step(reported):
    def freeze(model, number):
        model.lm_head.requires_grad_(not 100 <= number < 180)

    model = llama()
    mfu_agent.init(model)
    train(model, [padded([20])] * 190, before_step=freeze)
    assert reported.flops == 190 * llama_flops([20]) - 80 * 2 * 20 * HIDDEN * VOCABULARY


def test_a_freeze_that_changes_no_nodes_is_noticed_within_a_tenth_of_a_second(
    reported, monkeypatch
):
    def freeze(model, number):
        steps.append(number)
        model[1].requires_grad_(number < 100)

    steps = []
    monkeypatch.setattr(watcher, "monotonic", lambda: len(steps) * 0.01)
    model = torch.nn.Sequential(*(torch.nn.Conv1d(4, 4, 1) for _ in range(2)))
    mfu_agent.init(model)
    train(model, [torch.ones(1, 4, 8)] * 150, before_step=freeze)
    products = reported.flops / (2 * 4 * 4 * 8)  # Five in a step, or four with the freeze.
    assert 5 * 100 + 4 * 50 <= products <= 5 * 110 + 4 * 40


class AtEachStep(transformers.TrainerCallback):
    """Notes whether the model has hooks, and calls `change` before step number 21."""

    def __init__(self, change):
        self.change, self.had_hooks = change, []

    def on_step_begin(self, args, state, control, model, **_):
        self.had_hooks.append(bool(model._forward_hooks))
        if state.global_step == 20:
            self.change(model)


@pytest.fixture
def fit(tmp_path):
    def fit(batches, change=lambda model: None, callbacks=(), **arguments):
        """Trains with transformers' Trainer. Returns whether each step began with hooks."""
        quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
        sizes = {"per_device_train_batch_size": 1, "num_train_epochs": 1}
        waiting, follower = iter(batches), AtEachStep(change)
        transformers.Trainer(
            llama(),
            transformers.TrainingArguments(str(tmp_path), **quiet, **sizes, **arguments),
            data_collator=lambda _: dict(next(waiting)),
            train_dataset=[{}] * len(batches),
            callbacks=[follower, *callbacks, MFUCallback()],
        ).train()
        return follower.had_hooks

    return fit


@pytest.mark.parametrize("is_width_fixed", [True, False])
def test_the_stock_trainers_batches_stand_in_for_the_hooks(reported, fit, is_width_fixed):
    lengths = draw_lengths(2 * STEPS)
    batches = [padded(one, 20 if is_width_fixed else max(one) + 1) for one in lengths]
    had_hooks = fit(batches, gradient_accumulation_steps=2)
    assert had_hooks[10] and not any(had_hooks[20:])
    assert reported.flops == total(lengths)
    assert reported.real_tokens == pytest.approx(sum(map(sum, lengths)))
    parts = reported.parts
    assert parts.last_step == STEPS and parts.forward > 0 and parts.backward > 0


def test_weights_that_are_frozen_later_count_from_that_step(reported, fit):
    fit([padded([20])] * STEPS, lambda model: model.lm_head.requires_grad_(False))
    heads_gradient = 2 * 20 * HIDDEN * VOCABULARY
    assert reported.flops == STEPS * llama_flops([20]) - (STEPS - 20) * heads_gradient


def test_a_later_hook_that_shortens_the_inputs_is_seen_at_once(reported, fit):
    def shorten(_model, args, kwargs):
        return args, {name: one[:, :10] if one.ndim else one for name, one in kwargs.items()}

    fit([padded([20])] * STEPS, lambda m: m.register_forward_pre_hook(shorten, with_kwargs=True))
    assert reported.flops == total([[20]] * 20 + [[10]] * (STEPS - 20))


def test_a_callback_that_begins_to_train_the_model_itself_brings_the_hooks_back(reported, fit):
    class SecondPass(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            if state.global_step >= 20:
                model(**padded([20])).loss.backward()

    had_hooks = fit([padded([20])] * 50, callbacks=[SecondPass()])
    assert not had_hooks[20] and all(had_hooks[21:])
    assert reported.flops == (20 + 2 * 30) * llama_flops([20])
