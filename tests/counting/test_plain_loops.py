"""`init(model)` alone counts any module, in a loop of the user's own."""

import copy
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import mfu_agent
from mfu_agent.torch_access import dispatch_mode
from mfu_agent.trainer.steps.lifecycle import LIFECYCLE
from mfu_agent.trainer.steps.step_source import StepSource
from mfu_agent.trainer.work import call_counter
from mfu_agent.trainer.work.observing import observer
from tests.counting import loops
from tests.counting.loops import (
    Decoder,
    cnn,
    counted_by_torch,
    decoder_flops,
    ids,
    llama_flops,
    train,
)
from tests.counting.transformers_models import llama


@pytest.fixture
def recordings(monkeypatch):
    """The number of operators in each recording."""
    sizes, recording = [], observer.Observation
    monkeypatch.setattr(
        observer, "Observation", lambda *a: sizes.append(a[0].operators) or recording(*a)
    )
    return sizes


def text(*shape, **more):
    tokens = ids(*shape)
    return {"input_ids": tokens, "labels": tokens, **more}


def test_a_cnn_is_counted_in_samples_with_a_short_last_batch(reported, recordings, capfd):
    model, batches = cnn(), [torch.randn(rows, 3, 16, 16) for rows in [4] * 11 + [3]]
    flops, losses = counted_by_torch(model, batches)
    mfu_agent.init(model)
    assert train(model, batches) == losses
    assert reported.flops == pytest.approx(flops)
    assert (reported.totals.steps, reported.totals.tokens) == (12, 47)
    assert (reported.workload.unit, reported.workload.flops_source) == ("samples", "observed")
    assert len(recordings) <= 4
    assert capfd.readouterr().err == ""


def test_images_of_many_sizes_are_counted(reported):
    sizes = [(16, 16), (20, 12), (13, 27), (24, 24), (9, 31), (18, 22), (30, 10), (21, 21)] * 2
    model, batches = cnn(), [torch.randn(2, 3, *size) for size in sizes]
    flops, _ = counted_by_torch(model, batches)
    mfu_agent.init(model)
    train(model, batches)
    assert reported.flops == pytest.approx(flops, rel=0.005)


@pytest.mark.parametrize("microbatches", [1, 3])
def test_lengths_that_vary_are_counted_from_a_few_recordings(reported, recordings, microbatches):
    lengths = random.Random(0).choices(range(12, 24), k=20 * microbatches)
    steps = [lengths[i : i + microbatches] for i in range(0, len(lengths), microbatches)]
    model = Decoder()
    mfu_agent.init(model, attention="mask")
    train(model, [[ids(2, length) for length in step] for step in steps])
    assert reported.flops == pytest.approx(decoder_flops(lengths * 2))
    assert (reported.totals.tokens, reported.workload.unit) == (2 * sum(lengths), "tokens")
    assert len(recordings) <= 4


@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputation_counts_towards_hfu_alone(reported, reentrant):
    model = Decoder(reentrant)
    mfu_agent.init(model, attention="mask")
    train(model, [ids(2, 20)] * 3)
    assert reported.flops == pytest.approx(decoder_flops([20] * 6))
    assert reported.workload.recomputed_score_ratio == 0.333


def test_padding_is_no_model_work(reported):
    lengths = [20, 7, 3]
    mask = torch.arange(20) < torch.tensor(lengths)[:, None]
    model = Decoder()
    mfu_agent.init(model, attention="mask")
    train(model, [{"ids": ids(3, 20), "attention_mask": mask}] * 3)
    assert reported.flops == pytest.approx(decoder_flops(lengths * 3))
    assert (reported.totals.tokens, reported.real_tokens) == (180, pytest.approx(90))


def test_a_long_step_is_recorded_in_part(reported, recordings, monkeypatch):
    monkeypatch.setattr(observer, "_ENOUGH_OPERATORS", 1)
    model = Decoder()
    mfu_agent.init(model, attention="mask")
    train(model, [ids(2, 20)] * 2)
    whole = recordings[-1]
    train(model, [[ids(2, 20)] * 8] * 2)
    assert reported.flops == pytest.approx(decoder_flops([20] * 36))
    assert recordings[2] < whole


@pytest.mark.parametrize("make_model", [llama, Decoder])
def test_layers_frozen_and_thawed_in_mid_run_are_followed(reported, make_model):
    def freeze(model, step):
        for name, weight in model.named_parameters():
            weight.requires_grad = not (3 <= step < 6 and ("embed" in name or ".0." in name))

    model = make_model()
    batches = [text(2, 20) if make_model is llama else ids(2, 20)] * 8
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):  # torch counts only this one.
        flops, _ = counted_by_torch(model, batches, before_step=freeze)
    mfu_agent.init(model)
    train(model, batches, before_step=freeze)
    assert reported.flops == pytest.approx(flops, rel=0.001)


def test_a_formula_with_a_length_is_never_watched_and_follows_freezing(reported, recordings):
    def freeze(model, step):
        model.model.requires_grad_(step < 2)

    model, batch = llama(), text(2, 20)
    flops, _ = counted_by_torch(model, [batch] * 4, before_step=freeze)
    mfu_agent.init(model, seq_len=20)
    for step in range(4):
        freeze(model, step)
        mfu_agent.report_step(40, 0.001)
    assert reported.flops == pytest.approx(flops, rel=0.001)
    assert (reported.workload.flops_source, recordings) == ("formula", [])


def test_a_formula_that_is_right_is_kept(reported, recordings):
    model = llama()
    mfu_agent.init(model, attention="mask")
    train(model, [text(2, length) for length in range(10, 20)])
    assert reported.flops == llama_flops([*range(10, 20)] * 2)
    assert (reported.workload.flops_source, len(recordings)) == ("formula", 2)


@pytest.mark.parametrize("seq_len", [None, 20])
def test_an_edited_layer_is_not_counted_from_the_config(reported, seq_len):
    model = llama()
    model.model.layers[0].mlp = nn.Sequential(nn.Linear(32, 400), nn.Linear(400, 32))
    flops, _ = counted_by_torch(model, batches := [text(2, 20)] * 3)
    mfu_agent.init(model, seq_len=seq_len)
    train(model, batches)
    assert reported.flops == pytest.approx(flops)
    assert reported.workload.flops_source == "observed"


@pytest.mark.parametrize("is_given", [True, False])
def test_a_teacher_is_counted_whether_or_not_it_is_given(reported, is_given):
    student, teacher = llama(), llama(num_hidden_layers=3).eval()

    def distil(model, batch):
        with torch.no_grad():
            target = teacher(batch).logits
        return (model(batch).logits - target).square().mean()

    batches = [ids(2, length) for length in (12, 20, 16, 18, 14, 13, 19, 15)]
    flops, _ = counted_by_torch(student, batches, distil)
    mfu_agent.init([student, teacher] if is_given else student)
    train(student, batches, distil)
    assert reported.flops == pytest.approx(flops, rel=0.001)
    assert reported.totals.tokens == sum(batch.numel() for batch in batches)


def test_a_report_that_is_slow_to_begin_keeps_the_teachers_call_in_its_step(reported, monkeypatch):
    student, teacher = llama(), llama(num_hidden_layers=3).eval()

    def distil(model, batch):
        with torch.no_grad():
            target = teacher(batch).logits
        return (model(batch).logits - target).square().mean()

    flops, _ = counted_by_torch(student, batches := [ids(2, 12)] * 4, distil)
    mfu_agent.init([student, teacher])
    monkeypatch.setattr(LIFECYCLE, "_follow_optimizers", lambda: time.sleep(0.2))
    train(student, batches, distil)
    assert reported.flops == pytest.approx(flops, rel=0.001)


def test_a_teacher_that_joins_later_is_counted_from_its_first_step(reported):
    def distil(model, batch):
        with torch.no_grad():
            target = teacher(batch["input_ids"]).logits
        return (model(**batch).logits - target).square().mean()

    student, teacher, batch = llama(), llama(), text(2, 20)
    flops, _ = counted_by_torch(student, [batch] * 3, distil)
    mfu_agent.init(student)
    train(student, [batch] * 4)
    before = reported.flops
    train(student, [batch] * 3, distil)
    assert reported.flops - before == pytest.approx(flops)


def test_a_gradient_penalty_is_model_work_and_no_recomputation(reported):
    def penalty(model, images):
        (slope,) = torch.autograd.grad(model(images).sum(), images, create_graph=True)
        return slope.square().sum()

    model = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.Tanh())
    mfu_agent.init(model)
    train(model, [torch.randn(2, 3, 8, 8, requires_grad=True)] * 3, penalty)
    # The forward pass and the input's gradient, and then two gradients of each of those.
    assert reported.flops == 3 * 6 * (2 * 2 * 36 * 8 * 27)
    assert reported.workload.recomputed_linear_ratio == 0


def test_evaluation_and_phases_are_no_part_of_a_step(reported):
    def evaluate(model, step):
        with torch.no_grad():
            model.eval()(ids(5, 9))
            with mfu_agent.phase("sampling"):
                model.train()(ids(5, 9))

    model = Decoder()
    mfu_agent.init(model, attention="mask")
    train(model, [ids(2, 20)] * 5, before_step=evaluate)
    assert reported.flops == pytest.approx(decoder_flops([20] * 10))
    assert reported.totals.tokens == 200


def test_an_optimizers_own_products_are_left_out(reported):
    model = nn.Sequential(nn.Linear(16, 64, bias=False), nn.Linear(64, 8, bias=False))
    mfu_agent.init(model)
    train(model, [torch.randn(4, 16)] * 3, optimizer=torch.optim.Muon(model.parameters()))
    assert reported.flops == 3 * 4 * (4 * 16 * 64 + 6 * 64 * 8)


@pytest.mark.parametrize("is_inside", [False, True])
def test_an_optimizer_that_steps_between_or_inside_backward_passes_is_left_out(reported, is_inside):
    model = nn.Sequential(nn.Linear(16, 64, bias=False), nn.Linear(64, 8, bias=False))
    optimizer = torch.optim.Muon([model[1].weight])
    if is_inside:
        model[1].weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    mfu_agent.init(model)
    for _ in range(3):
        for _ in range(2):
            model(torch.randn(4, 16)).sum().backward()
            optimizer.step()
        mfu_agent.report_step(8, 1.0)
    assert reported.flops == 3 * 8 * (4 * 16 * 64 + 6 * 64 * 8)
    assert reported.workload.precision.linear_shares == {"fp32": 1}


@pytest.mark.parametrize("most_operators", [30_000, 500])
def test_an_evaluation_before_dt_began_is_no_part_of_a_step(reported, monkeypatch, most_operators):
    monkeypatch.setattr(dispatch_mode, "_MAX_OTHER_OPERATORS", most_operators)
    torch.compiler.reset()
    model, average, depths = Decoder(), Decoder(), []
    mfu_agent.init(model, attention="mask")
    for step in range(6):
        with torch.no_grad():
            for _ in range(20 if step == 1 else 0):
                average(ids(2, 20))
                depths.append(torch._C._len_torch_dispatch_stack())
        train(model, [ids(2, 20)], report=False)
        mfu_agent.report_step(40, 1e-6)
    assert reported.flops == pytest.approx(decoder_flops([20] * 12))
    assert depths[-1] == (1 if most_operators > 500 else 0)


def test_steps_that_are_reported_in_inference_mode_are_counted(reported):
    torch.compiler.reset()
    model = Decoder()
    mfu_agent.init(model, attention="mask")
    for _ in range(4):
        train(model, [ids(2, 20)], report=False)
        with torch.inference_mode():
            mfu_agent.report_step(40, 1.0)
    assert reported.flops == pytest.approx(decoder_flops([20] * 8))


def test_gradients_by_torch_func_are_no_recomputation(reported):
    def loss(weights, x):
        return torch.func.functional_call(model, weights, (x,)).sum()

    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    mfu_agent.init(model)
    for _ in range(3):
        torch.func.grad(loss)(dict(model.named_parameters()), torch.randn(8, 8))
        mfu_agent.report_step(8, 1.0)
    assert (reported.flops, reported.workload.recomputed_linear_ratio) == (3 * 10 * 8**3, 0)


def test_a_loop_that_calls_the_models_parts_is_counted(reported):
    def by_parts(model, batch):
        return model.head(model.blocks[1](model.blocks[0](model.embed(batch)))).mean()

    model = Decoder()
    mfu_agent.init(model, attention="mask")
    train(model, [ids(2, 20)] * 4, by_parts)
    assert reported.flops == pytest.approx(decoder_flops([20] * 8))
    assert reported.totals.tokens == 160


def test_a_recurrent_layer_is_counted(reported):
    model = nn.LSTM(8, 16, batch_first=True)
    mfu_agent.init(model)
    batch = torch.randn(2, 5, 8, requires_grad=True)
    train(model, [batch] * 3, lambda model, batch: model(batch)[0].mean())
    assert reported.flops == 3 * 10 * 6 * 4 * 16 * (8 + 16)


def test_a_source_needs_to_supply_only_its_model(reported):
    model = cnn()

    class Minimal(StepSource):
        reported_scope = "replica"

        def find_model(self):
            return [model]

    flops, _ = counted_by_torch(model, batches := [torch.randn(4, 3, 8, 8)] * 3)
    source = Minimal()
    for batch in batches:
        assert source.attach()
        train(model, [batch], report=False)
        source.report(None, None)
    assert (reported.totals.tokens, reported.flops) == (12, pytest.approx(flops))


def test_with_recordings_off_a_model_with_no_formula_has_a_reason_and_a_remedy(reported):
    model = Decoder()
    mfu_agent.init(model, observe=False)
    train(model, [ids(2, 20)] * 3)
    assert reported.totals.counted_seconds == 0
    assert "MFU_AGENT_OBSERVE is 0" in reported.workload.reason
    assert "MFU_AGENT_FLOPS_PER_TOKEN" in reported.workload.reason
    mfu_agent.init(flops_per_token=1000)
    mfu_agent.report_step(40, 0.001)
    assert (reported.totals.linear_flops, reported.workload.reason) == (40_000, "")
    assert reported.workload.flops_source == "given"


def test_the_users_own_flops_are_not_checked(reported, recordings):
    model = Decoder()
    mfu_agent.init(model)
    for _ in range(4):
        train(model, [ids(2, 20)], report=False)
        mfu_agent.report_step(40, 0.001, flops=1e6)
    assert (reported.flops, reported.workload.flops_source) == (4e6, "given")
    assert len(recordings) == 1  # The first step ran before it brought its FLOPs.


def test_the_users_profile_is_as_it_would_be_and_its_steps_are_counted_afterwards(reported):
    def profile_two_steps(report):
        with torch.profiler.profile() as profile:
            train(model, [ids(2, 20)] * 2, report=report)
        return Counter(event.name for event in profile.events())

    model = Decoder()
    alone = profile_two_steps(report=False)
    mfu_agent.init(model, attention="mask")
    train(model, [ids(2, 20)])  # The next step is being recorded.
    assert profile_two_steps(report=True) == alone
    train(model, [ids(2, 20)] * 2)
    assert reported.flops == pytest.approx(decoder_flops([20] * 10))


def test_the_users_execution_trace_comes_first(reported, tmp_path):
    model = Decoder()
    mfu_agent.init(model, attention="mask")
    train(model, [ids(2, 20)])  # The next step is being recorded.
    theirs = torch.profiler.ExecutionTraceObserver().register_callback(str(tmp_path / "t.json"))
    theirs.start()
    train(model, [ids(2, 20)] * 2)
    theirs.unregister_callback()
    train(model, [ids(2, 20)] * 2)
    assert (tmp_path / "t.json").read_text().count('"name": "aten::linear"') == 2 * 9
    assert reported.flops == pytest.approx(decoder_flops([20] * 10))


def test_a_range_may_stay_open_from_one_recording_to_the_next(reported):
    model, open_range = Decoder(), torch.profiler.record_function("epoch")
    mfu_agent.init(model, attention="mask")
    train(model, [ids(2, 20)])
    with open_range:
        train(model, [ids(2, 20)])
    train(model, [ids(2, 20)] * 2)
    assert reported.flops == pytest.approx(decoder_flops([20] * 8))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_loader_that_forks_during_a_recording_adds_nothing_to_it(reported):
    def collate(rows):
        torch.ones(64, 64) @ torch.ones(64, 64)
        return ids(2, 20)

    model = Decoder()
    mfu_agent.init(model, attention="mask")
    loader = torch.utils.data.DataLoader(
        [0], collate_fn=collate, num_workers=1, multiprocessing_context="fork"
    )
    for _ in range(4):
        train(model, loader)
    assert reported.flops == pytest.approx(decoder_flops([20] * 8))


def test_what_another_thread_multiplies_is_not_the_models_work(reported):
    def loss_of(model, batch):
        with ThreadPoolExecutor() as pool:
            pool.submit(torch.mm, torch.ones(64, 64), torch.ones(64, 64)).result()
        return model(batch).mean()

    model = Decoder()
    mfu_agent.init(model, attention="mask")
    train(model, [ids(2, 20)] * 4, loss_of)
    assert reported.flops == pytest.approx(decoder_flops([20] * 8))


@pytest.mark.parametrize("make_model", [llama, Decoder])
def test_steps_that_repeat_are_still_checked_in_time(reported, recordings, monkeypatch, make_model):
    model = make_model()
    batches = [text(2, 20) if make_model is llama else ids(2, 20)] * 6
    mfu_agent.init(model)
    train(model, batches)
    before, later = len(recordings), time.monotonic() + 601
    monkeypatch.setattr(call_counter, "monotonic", lambda: later)
    LIFECYCLE.queue.inspect_soon()  # As it would have been long before.
    train(model, batches)
    assert len(recordings) == before + 1


def test_a_repeated_step_is_counted_once_and_any_change_anew(reported, monkeypatch):
    def step(length, dt, **given):
        train(model, [ids(2, length)], report=False)
        mfu_agent.report_step(2 * length, dt, **given)

    model, counted, count = Decoder(), [], call_counter.WatchedCounter.count
    mfu_agent.init(model, attention="mask")
    for length in (20, 12, 16, 20, 20, 20):
        step(length, 10.0)  # With equal times, an earlier step's count looks like this one's.
    before = reported.flops
    monkeypatch.setattr(
        call_counter.WatchedCounter, "count", lambda *a: counted.append(1) or count(*a)
    )
    step(20, 11.0)
    step(20, 12.0)
    assert not counted
    step(20, 10.0, flops=1e6)
    step(20, 10.0)
    step(12, 10.0)
    assert reported.flops - before == pytest.approx(decoder_flops([20] * 6 + [12] * 2) + 1e6)
    assert reported.totals.seconds == 113


def test_recordings_stop_when_the_budget_is_spent(reported, recordings, monkeypatch):
    monkeypatch.setattr(observer, "_FIRST_BUDGET_SECONDS", 1e-6)
    monkeypatch.setattr(observer, "_BUDGET_SHARE", 0)
    model = Decoder()
    mfu_agent.init(model)
    train(model, [ids(2, length) for length in range(8, 22)])
    assert (len(recordings), reported.totals.counted_seconds) == (1, 0)
    assert "too few steps could be observed" in reported.workload.reason


@pytest.mark.parametrize("order", ["compiled first", "compiled later", "in place"])
@pytest.mark.parametrize("make_model", [cnn, lambda: Decoder(reentrant=False)])
@pytest.mark.slow
def test_compiled_code_is_counted_and_left_as_it_is(reported, make_model, order):
    def run(model, is_reported):
        torch._dynamo.reset()
        graphs, calls = [], []

        def backend(graph, inputs):
            graphs.append(graph.code)
            compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
            return lambda *arguments: calls.append(1) or compiled(*arguments)

        if is_reported and order != "compiled first":
            mfu_agent.init(model, attention="mask")
        if order == "in place":
            model.compile(backend=backend)
        else:
            model = torch.compile(model, backend=backend, fullgraph=True)
        if is_reported and order == "compiled first":
            mfu_agent.init(model, attention="mask")
        losses = train(model, batches, report=is_reported)
        if is_reported:
            assert (reported.flops, reported.totals.tokens) == (pytest.approx(flops), size)
            mfu_agent.shutdown()
        return losses + train(model, batches[:1], report=False), graphs, len(calls)

    model = make_model()
    if make_model is cnn:
        batches, size = [torch.randn(4, 3, 8, 8)] * 5, 20
        flops, _ = counted_by_torch(model, batches)
    else:
        batches, size, flops = [ids(2, 20)] * 5, 200, loops.decoder_flops([20] * 10)
    alone = run(copy.deepcopy(model), False)
    assert run(model, True) == alone
