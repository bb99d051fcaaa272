"""The parts' arithmetic, on made-up readings whose answers are worked out by hand."""

import json

import pytest

from benchmarks import replay
from gpu_check.figure import Figure, check
from gpu_check.parts import activity, clock, overhead
from mfu_agent.devices import load_catalogue
from tests.support.nvml import H100


def by_name(figures):
    return {figure.name.partition(": ")[2] or figure.name: figure for figure in figures}


@pytest.mark.parametrize(
    ("nvml_mhz", "inside_mhz", "over_assumed", "ok"),
    [
        (1980, 1830, 1, True),
        (1500, 1500, 1, True),  # What a cap at 1830 MHz foretells.
        (1500, 1386, 0.924, False),  # What a ratio of 1830 to 1980 foretells.
    ],
)
def test_the_clock_part_tells_a_cap_from_a_ratio(nvml_mhz, inside_mhz, over_assumed, ok):
    cycles = 2 * inside_mhz * 1e6
    reading = clock.Reading(cycles, 2.0, cycles * 3072, nvml_mhz * 1e6)
    figures = by_name(clock.compare("full load", reading, load_catalogue().resolve(H100)))
    assert figures["the clock inside the kernel"].value == inside_mhz
    found = figures["inside over the clock that MFU assumes"]
    assert (found.value, found.ok) == (pytest.approx(over_assumed), ok)
    assert figures["FLOPs a cycle over the peak's"].value == 3072 / 4096


def test_a_kernel_with_no_tensor_work_checks_the_method():
    reading = clock.Reading(1800e6, 1.0, 0, 1980e6)
    figures = by_name(clock.compare("control", reading, load_catalogue().resolve(H100)))
    assert figures["inside over NVML's"].ok is False


@pytest.mark.parametrize(
    ("signals", "points", "ok"),
    [
        ({"tensor_active_ratio": 0.82}, 2, True),
        ({"tensor_active_ratio": 0.4}, -40, False),
        ({"sm_active_ratio": 0.8}, None, False),
    ],
)
def test_tensor_activity_is_held_against_the_known_load(signals, points, ok):
    found = list(activity.compare("bf16", signals, 0.8))[-1]
    assert (found.value, found.ok) == (pytest.approx(points), ok)


@pytest.mark.parametrize(
    ("without", "with_us", "percent", "ok"),
    [([1, 1], [1.002], 0.2, True), ([1, 1], [1.02], 2, False), ([0.98, 1.02], [1.02], 2, None)],
)
def test_an_overhead_within_the_noise_gets_no_verdict(without, with_us, percent, ok):
    found = by_name(overhead.compare(without, with_us))["time added to a step"]
    assert (found.value, found.ok) == (pytest.approx(percent), ok)


def test_a_rehearsal_keeps_only_what_it_measured():
    made_up = Figure("clock", 1980.0, ok=True).as_reported(is_rehearsal=True)
    assert (made_up.value, made_up.ok, made_up.reason) == (None, None, "it needs a GPU")
    assert check("counted", False).as_reported(is_rehearsal=True).ok is False


@pytest.mark.parametrize(
    ("gpu", "mhz", "reasons", "figure", "met"),
    [
        (H100, 1700, 0x4, "none in 400 steps", True),
        (H100, 600, 0x48, "throttled in 400 steps", False),
        ("NVIDIA Z1", 1700, 0x4, "skipped, since the catalogue lacks this GPU", None),
    ],
)
def test_the_replay_benchmark_plays_a_recording(tmp_path, gpu, mhz, reasons, figure, met):
    recording = {
        "rehearsal": False,
        "gpu": gpu,
        "step_end_and_seconds": [(0.055 * step, 0.055) for step in range(1, 401)],
        "time_mhz_and_reasons": [(quarter / 4, mhz, reasons) for quarter in range(88)],
    }
    (tmp_path / "gpu_check_recording.json").write_text(json.dumps(recording))
    assert [row[1:] for row in replay.run(tmp_path)] == [(figure, met)]
