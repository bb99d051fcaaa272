"""How the findings do on recordings of real runs, each beside its target."""

import logging
from itertools import groupby
from statistics import median

from benchmarks import recordings, straggler_traces
from benchmarks.simulation.replay import RUN
from mfu_agent.devices import load_catalogue

SLOWDOWN, SLOWDOWN_SECONDS, BIN_SECONDS = 0.05, 3600, 900


def run(folder):
    if folder is None:
        yield (
            "skipped",
            "it needs recordings, as in: python -m benchmarks replay --recordings DIR",
            None,
        )
        return
    logging.disable()
    try:
        figures = 0
        for part in (
            _healthy_intervals,
            _h100,
            _a40,
            _sampled,
            _healthy_steps,
            straggler_traces.replay,
            _gpu_checks,
        ):
            for figure in part(folder):
                figures += 1
                yield figure
        if not figures:
            yield "recordings", f"{folder} has none of the files in benchmarks/recordings.py", False
    finally:
        logging.disable(logging.NOTSET)


def _count(replay, kind):
    return len(replay.warnings(kind))


def _critical(replay):
    return sum("critical" in episode.severities for episode in replay.episodes.values())


def _tally(replays):
    """Critical findings, drops, and a description of the runs."""
    critical = drops = runs = seconds = 0
    for replay in replays:
        critical, drops = critical + _critical(replay), drops + _count(replay, "mfu_drop")
        runs, seconds = runs + 1, seconds + replay.now
    return critical, drops, f"in {runs} runs of {seconds / 3600:,.0f} h"


def _healthy_intervals(folder):
    if runs := recordings.read_runs(folder, "steps/mlperf_v5.1.json"):
        critical, drops, extent = _tally(map(recordings.play_intervals, runs))
        yield "critical findings on MLPerf's runs (none)", f"{critical} {extent}", not critical
        yield "  mfu_drop on them", drops, None


def _healthy_steps(folder):
    if runs := recordings.read_runs(folder, "steps/modded_nanogpt.json"):
        for grows, what in ((False, "constant work"), (True, "a growing attention window")):
            chosen = [[ms / 1000 for ms in r["ms"]] for r in runs if r["window_grows"] == grows]
            critical, drops, extent = _tally(map(recordings.play_steps, chosen))
            yield f"modded-nanogpt, {what}", f"{critical} critical, {drops} mfu_drop {extent}", None


def _gpu_checks(folder):
    for path in sorted(folder.rglob("gpu_check_recording.json")):
        recording = recordings.read_runs(path.parent, path.name)
        what = "a rehearsal of gpu-check" if recording["rehearsal"] else recording["gpu"]
        if load_catalogue().resolve(recording["gpu"]) is None:
            yield what, "skipped, since the catalogue lacks this GPU", None
            continue
        replay = recordings.play_gpu_check(recording)
        kinds = sorted({episode.kind for episode in replay.episodes.values() if episode.openings})
        steps = replay.cluster.runs[RUN].totals().steps
        figure = f"{', '.join(kinds) or 'none'} in {steps:.0f} steps"
        yield f"warnings on {what} (none)", figure, None if recording["rehearsal"] else not kinds


def _h100(folder):
    runs = recordings.read_runs(folder, "clocks/h100_index.json")
    for reasons in (True, False) if runs else ():
        false = healthy = drops = blamed = 0
        delays = []
        for run in runs:
            replay, locked = recordings.play_h100(folder, run, reasons), run["locked_gpus"]
            slow = replay.warnings("throttled")
            named = [(t, list(f.ranks)) for episode in slow for t, f in episode.seen]
            if locked:
                right = named and all(ranks == locked for _, ranks in named)
                delays.append(named[0][0] - 1 if right else float("inf"))
            else:
                false, healthy = false + _count(replay, "throttled"), healthy + 1
            # The only drop in these runs is a planned change of work, which no GPU explains.
            for drop in replay.warnings("mfu_drop"):
                drops += 1
                blamed += any("Likely cause" in finding.message for _, finding in drop.seen)
        yield (
            "H100s, with a power cap as the reason" if reasons else "H100s, with no reasons",
            "",
            None,
        )
        yield "  throttled on healthy nodes (none)", f"{false} in {healthy} runs", not false
        found = sum(delay <= 30 for delay in delays)
        figure = f"{found} of {len(delays)}, after at most {max(delays, default=0):.0f} s"
        yield "  a locked GPU named within 30 s (all)", figure, found == len(delays)
        yield "  drops blamed on a finding (none)", f"{blamed} of {drops}", not blamed


def _a40(folder):
    manifest = recordings.read_runs(folder, "manifest.json")
    faulty = {entry["file"] for entry in manifest if entry["status"].startswith("fault")}
    for path in sorted(folder.glob("clocks/a40_*.csv")):
        replay = recordings.play_a40(path)
        count = _count(replay, "throttled")
        seen = [finding for episode in replay.warnings("throttled") for _, finding in episode.seen]
        ranks = sorted({rank for finding in seen for rank in finding.ranks})
        figure = f"{count} in {replay.now / 3600:.1f} h" + f", naming ranks {ranks}" * bool(ranks)
        if f"clocks/{path.name}" in faulty:
            yield f"throttled on {path.stem}, which has a hot GPU (1 or 2)", figure, count in (1, 2)
        else:
            yield f"throttled on {path.stem}", figure, None


def _sampled(folder):
    runs = recordings.read_runs(folder, "steps/megatron_golden.json")
    drops, openings, seconds, slowdowns, details = 0, 0, 0.0, [], []
    for run in runs:
        replay, points = recordings.play_sampled(run)
        drops, seconds = drops + _count(replay, "mfu_drop"), seconds + replay.now
        episodes = replay.warnings("mfu_drop")
        openings += sum(episode.openings for episode in episodes)
        open_at = [t for episode in episodes for t, finding in episode.seen if finding.cost >= 0.02]
        for began, ended in find_slowdowns(points):
            slowdowns.append(found := any(began <= t <= ended for t in open_at))
            if not found:
                details.append(("  missed", f"{run['name']}, {began / 3600:.1f} h in", None))
        for episode in episodes:
            when, message = episode.opened_at / 3600, episode.seen[0][1].message.partition(". ")[0]
            text = f"{run['name']}, {when:.1f} h in, warned {episode.openings}x: {message}"
            details.append(("  drop", text, None))
    if runs:
        figure = f"{drops} in {len(runs)} runs of {seconds / 3600:,.0f} h"
        yield "mfu_drop on Megatron's golden runs (under 15)", figure, drops < 15
        yield "  times that they opened as warnings, also after a restart", openings, None
        figure = f"{sum(slowdowns)} of {len(slowdowns)}"
        yield "slowdowns of 5% for an hour that were found (all)", figure, all(slowdowns)
        yield from details
    for path in sorted(folder.glob("raw/*.log")):
        count = _count(recordings.play_onset(path), "mfu_drop")
        yield f"mfu_drop on {path.stem} (1)", count, count == 1


def find_slowdowns(points):
    """Labels, with hindsight, the hours whose every quarter is 5% over all the time before.

    `points` are times and step lengths. A run's first hour only serves as the reference.
    """
    bins = [
        (number * BIN_SECONDS, median(seconds for _, seconds in group))
        for number, group in groupby(points, key=lambda point: point[0] // BIN_SECONDS)
    ]
    index = SLOWDOWN_SECONDS // BIN_SECONDS
    while index < len(bins):
        limit, end = median(seconds for _, seconds in bins[:index]) * (1 + SLOWDOWN), index
        while end < len(bins) and bins[end][1] >= limit:
            end += 1
        if (end - index) * BIN_SECONDS >= SLOWDOWN_SECONDS:
            yield bins[index][0], bins[end - 1][0] + BIN_SECONDS
            index = end
        index += 1
