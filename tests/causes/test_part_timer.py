"""A step's parts in the training process, on a clock that only the loop's own work moves."""

import gc
import pickle
import types
from array import array
from itertools import count

import pytest
import torch
from pytest import approx
from torch.utils.data import DataLoader

from mfu_agent.channel.memory import read_timed_parts
from mfu_agent.channel.messages import Layout, StepTotals
from mfu_agent.safety.patches import Target
from mfu_agent.trainer.job.framework import Framework
from mfu_agent.trainer.timing import part_clock, skipped_updates, wait_clock
from mfu_agent.trainer.timing.loop_timers import LoopTimers
from mfu_agent.trainer.timing.phases import PhaseClock
from tests.support.lagging_gpu import LaggingGpu

FORWARD, BACKWARD, UPDATE = 0.1, 0.2, 0.03


class Model(torch.nn.Linear):
    def __init__(self, work):
        super().__init__(2, 2)
        self.work = work

    def forward(self, inputs):
        self.work(FORWARD)
        outputs = super().forward(inputs).sum()
        if outputs.requires_grad:
            outputs.register_hook(lambda _: self.work(BACKWARD))
        return outputs * 1


class Descent(torch.optim.Optimizer):
    def __init__(self, model):
        super().__init__(model.parameters(), {})
        self.work = model.work

    def step(self, closure=lambda: None):
        closure()
        self.work(UPDATE)


class Loop:
    def __init__(self, monkeypatch, on_gpu):
        self.now, self.gpu = 1.0, LaggingGpu(lambda: self.now, self.sleep)
        for module in (part_clock, wait_clock):
            monkeypatch.setattr(module, "monotonic", lambda: self.now)
        if on_gpu:
            self.gpu.patch(monkeypatch, torch.cuda)
        self.model = Model(self.gpu.launch if on_gpu else self.sleep)
        self.optimizer, self.timers = Descent(self.model), LoopTimers(PhaseClock(), has_peers=True)
        self.follow()

    def follow(self, layout=None, framework=Framework):
        return self.timers.follow(None, framework(), [self.model], layout or Layout())

    def sleep(self, seconds):
        self.now += seconds

    def both_passes(self):
        self.model(torch.ones(2)).backward()

    def plain_step(self):
        self.both_passes()
        self.optimizer.step()

    def train(self, step, steps=22, before=lambda: None):
        """A mean step's parts and its wait for the host, without the two steps of start-up."""
        timed = []
        for number in range(1, steps + 1):
            before()
            began_at = self.now
            step()
            self.timers.parts.end_step()
            self.timers.settle(number, began_at, self.now, self.now - began_at, False)
            timed.append(read_timed_parts(StepTotals(timed_parts=self.timers.packed_parts)))
        self.records_with_parts = sum(one.steps > 0 for one in timed)
        _, known, _, *seconds = map(sum, zip(*timed, strict=True))
        waits = array("d", self.timers.packed_waits)[-3:-1]
        return [own / (known or 1) for own in seconds], [own / (steps - 2) for own in waits]


@pytest.fixture(params=["cpu", "gpu"])
def loop(request, monkeypatch):
    gc.disable()
    loop = Loop(monkeypatch, request.param == "gpu")
    yield loop
    gc.enable()
    loop.timers.close()


on_gpu = pytest.mark.parametrize("loop", ["gpu"], indirect=True)
on_cpu = pytest.mark.parametrize("loop", ["cpu"], indirect=True)


def test_parts_add_up_over_microbatches_and_the_loops_own_code_is_a_wait(loop):
    def step():
        for _ in range(3):
            loop.sleep(0.05)
            loop.both_passes()
            loop.gpu.item()
        loop.optimizer.step()
        loop.gpu.item()

    parts, waits = loop.train(step)
    assert parts == approx([3 * FORWARD, 3 * BACKWARD, 0, UPDATE])
    assert waits == approx([0.15, 0])


def test_passes_in_the_optimizers_closure_are_not_the_optimizers(loop):
    parts, waits = loop.train(lambda: (loop.optimizer.step(loop.both_passes), loop.gpu.item()))
    assert (parts, waits) == (approx([FORWARD, BACKWARD, 0, UPDATE]), [0, 0])


def test_an_update_goes_on_after_it_has_run_a_wrapped_model_without_gradients(loop):
    wrapper = torch.nn.Sequential(loop.model)
    loop.timers.follow(None, Framework(), [wrapper, loop.model], Layout())
    line_search = torch.no_grad()(lambda: wrapper(torch.ones(2)))
    step = lambda: (loop.both_passes(), loop.optimizer.step(line_search), loop.gpu.item())  # noqa: E731
    assert loop.train(step) == (approx([2 * FORWARD, BACKWARD, 0, UPDATE]), [0, 0])


def training_step(loop):
    with torch.no_grad():
        loop.model(torch.ones(2))
    loop.gpu.item()
    loop.sleep(0.05)
    return loop.model(torch.ones(2))


class WithClosure(Framework):
    closure_calls = (Target(__name__, "training_step"),)


def test_the_users_code_in_a_frameworks_closure_is_not_the_optimizers(loop):
    def closure():
        training_step(loop).backward()
        loop.model.work(UPDATE)  # As in a line search, which runs the closure several times.

    loop.follow(framework=WithClosure)
    step = lambda: (loop.optimizer.step(lambda: (closure(), closure())), loop.gpu.item())  # noqa: E731
    assert loop.train(step) == (
        approx([4 * FORWARD, 2 * BACKWARD, 0, 3 * UPDATE]),
        approx([0.1, 0]),
    )


@pytest.mark.parametrize("has_peers", [False, True])
def test_quick_steps_are_added_up_in_batches_that_lose_nothing(loop, has_peers):
    loop.timers.close()
    loop.timers, work, numbers = LoopTimers(PhaseClock(), has_peers), loop.model.work, count(1)
    loop.model.work = loop.optimizer.work = lambda seconds: work(seconds / 100)
    loop.follow()

    def step():
        loop.sleep(0.5 if next(numbers) % 101 == 0 else 0.001)
        loop.plain_step()
        loop.gpu.item()

    parts, waits = loop.train(step, 404)
    assert parts == approx([FORWARD / 100, BACKWARD / 100, 0, UPDATE / 100])
    assert waits == approx([(4 * 0.5 + 398 * 0.001) / 402, 0])
    assert loop.records_with_parts == 402 if has_peers else loop.records_with_parts < 100


def test_quick_steps_have_each_of_the_loaders_waits_taken_off_the_loops_own_code(loop):
    loop.timers.close()
    loop.timers, work = LoopTimers(PhaseClock(), has_peers=False), loop.model.work
    loop.model.work = loop.optimizer.work = lambda seconds: work(seconds / 100)
    loop.follow()
    batches = iter(DataLoader(range(1, 601), collate_fn=lambda rows: loop.sleep(0.002) or rows[0]))

    def step():
        loop.sleep(0.5 if next(batches) == 600 else 0.001)  # A long step ends the last batch.
        loop.plain_step()
        loop.gpu.item()

    assert loop.train(step, 600)[1] == approx([(0.5 + 597 * 0.001) / 598, 0])
    assert loop.records_with_parts < 150


@on_cpu
def test_quick_steps_that_each_idle_keep_every_window(loop):
    loop.timers.close()
    loop.timers, windows = LoopTimers(PhaseClock(), has_peers=False), []
    loop.model.work = loop.optimizer.work = lambda seconds: loop.sleep(seconds / 100)
    loop.follow()
    step = lambda: (loop.sleep(0.004), loop.plain_step())  # noqa: E731
    loop.train(step, 200, before=lambda: windows.extend(array("d", loop.timers.packed_windows)))
    assert len(windows) == 2 * (200 - 3)  # Two steps are start-up, and the last is not read.


@on_cpu
def test_quick_steps_that_are_mostly_out_of_sight_have_no_parts(loop):
    loop.timers.close()
    loop.timers, numbers = LoopTimers(PhaseClock(), has_peers=False), count()
    loop.model.work = loop.optimizer.work = lambda seconds: loop.sleep(seconds / 100)
    loop.follow()
    parts, _ = loop.train(
        lambda: loop.sleep(0.003) if next(numbers) % 8 else loop.plain_step(), 400
    )
    assert parts == approx([FORWARD / 100, BACKWARD / 100, 0, UPDATE / 100])


def test_code_before_dt_begins_is_a_wait_between_steps(loop):
    step = lambda: (loop.plain_step(), loop.gpu.item())  # noqa: E731
    assert loop.train(step, before=lambda: loop.sleep(0.04))[1] == approx([0, 0.04])


def test_the_loaders_wait_and_a_phase_are_not_the_loops_own_code(loop):
    batches = iter(DataLoader(range(100), collate_fn=lambda _: loop.sleep(0.3)))

    def step():
        next(batches)
        loop.sleep(0.02)
        loop.timers.parts.clock.follow_phases(True)
        loop.both_passes()
        loop.gpu.item()
        loop.timers.parts.clock.follow_phases(False)
        loop.plain_step()
        loop.gpu.item()

    assert loop.train(step) == (approx([FORWARD, BACKWARD, 0, UPDATE]), approx([0.02, 0]))


def test_a_teachers_pass_is_forward_and_ends_as_it_returns(loop):
    def step():
        with torch.no_grad():
            loop.model(torch.ones(2))
        loop.gpu.item()
        loop.sleep(0.05)
        loop.plain_step()
        loop.gpu.item()

    assert loop.train(step) == (approx([2 * FORWARD, BACKWARD, 0, UPDATE]), approx([0.05, 0]))


@on_gpu
@pytest.mark.parametrize(("own_seconds", "idle"), [(0.2, 0), (0.43, 0.1)])
def test_code_behind_queued_work_costs_only_the_time_for_which_the_gpu_idles(
    loop, own_seconds, idle
):
    parts, waits = loop.train(lambda: (loop.sleep(own_seconds), loop.plain_step()))
    assert parts == approx([FORWARD, BACKWARD, 0, UPDATE])
    assert waits == approx([idle, 0])


@on_gpu
def test_a_host_that_is_ten_steps_ahead_has_parts_and_no_wait(loop):
    steps = iter(range(100))
    parts, waits = loop.train(lambda: (loop.plain_step(), next(steps) % 10 or loop.gpu.item()), 42)
    assert (parts, waits) == (approx([FORWARD, BACKWARD, 0, UPDATE]), [0, 0])


@on_gpu
def test_no_event_is_recorded_or_polled_while_a_graph_is_captured(loop, monkeypatch):
    loop.train(loop.plain_step, 4)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    monkeypatch.setattr(torch.cuda.Event, "query", None)
    monkeypatch.setattr(torch.cuda, "Event", None)
    assert loop.train(loop.plain_step, 4)[1] == [0, 0]


@on_cpu
@pytest.mark.parametrize(("stage", "idle"), [(0, 0.05), (1, 0)])
def test_a_pipeline_stages_wait_for_its_neighbours_is_not_its_own_code(loop, stage, idle):
    loop.follow(Layout(2, {"pp": 2}, stage))

    def step():
        loop.sleep(0.05)
        loop.both_passes()
        loop.sleep(0.5)
        loop.plain_step()

    assert loop.train(step)[1] == approx([idle, 0])


@on_cpu
def test_a_forward_pass_that_is_not_seen_gives_no_parts_and_a_reason(loop):
    step = lambda: (loop.model.forward(torch.ones(2)).backward(), loop.optimizer.step())  # noqa: E731
    assert loop.train(step) == ([0, 0, 0, 0], [0, 0])
    assert loop.follow().parts_problem == ""  # It tries the model's own parts first.
    assert "not seen to begin" in loop.follow().parts_problem


@on_cpu
def test_a_loop_that_names_no_model_has_it_found_and_nothing_is_left_behind(loop):
    def step():
        loop.timers.follow(None, Framework(), [], Layout())
        loop.plain_step()

    assert loop.train(step)[0] == approx([FORWARD, BACKWARD, 0, UPDATE])
    assert not torch.nn.modules.module._global_forward_pre_hooks
    loop.model.work = None
    assert b"mfu_agent" not in pickle.dumps(loop.model)
    loop.timers.close()
    assert not loop.model._forward_pre_hooks
    assert not hasattr(torch.autograd._engine_run_backward, "__wrapped__")


@pytest.mark.parametrize("is_fused", [False, True])
@on_cpu
def test_a_scalers_skips_are_counted_once_a_step(loop, is_fused):
    model, scaler = torch.nn.Linear(2, 2), torch.amp.GradScaler("cpu")
    optimizers = [torch.optim.Adam([weight], fused=is_fused) for weight in model.parameters()]
    for factor in (1, torch.nan, torch.inf, 1, torch.nan):
        model.zero_grad()
        scaler.scale(model(torch.ones(2)).sum() * factor).backward()
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
        loop.timers.parts.end_step()
    assert loop.timers.parts.skips.count == 3


@on_gpu
def test_a_skip_on_the_gpu_is_read_only_once_its_flag_has_arrived(loop, monkeypatch):
    def copy_later(flag):
        event = torch.cuda.Event()
        event.record(None)
        return types.SimpleNamespace(event=event, tensor=torch.ones(1))

    monkeypatch.setattr(skipped_updates, "HostCopy", copy_later)
    flag, skips = types.SimpleNamespace(is_cuda=True), loop.timers.parts.skips
    scaler = types.SimpleNamespace(_per_optimizer_states={0: {"found_inf_per_device": {0: flag}}})
    for _ in range(3):
        loop.gpu.launch(1)
        skips.see_scaler(scaler)
        skips.steps += 1
    assert skips.count == 0
    loop.gpu.item()
    skips.see_scaler(None)
    assert skips.count == 3


@on_cpu
def test_debugging_switches_are_seen(loop, monkeypatch):
    assert loop.follow().debug_switches == []
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1")
    with torch.autograd.set_detect_anomaly(True):
        loop.both_passes()
    assert loop.follow().debug_switches == ["anomaly_detection", "launch_blocking"]
    monkeypatch.delenv("CUDA_LAUNCH_BLOCKING")
    monkeypatch.setattr("mfu_agent.trainer.timing.debug_switches.monotonic", lambda: loop.now)
    with torch.profiler.profile():
        loop.follow()
        loop.train(loop.plain_step, 5)
        assert loop.follow().debug_switches == []
        loop.train(loop.plain_step, 40)
        assert loop.follow().debug_switches == ["profiler"]
