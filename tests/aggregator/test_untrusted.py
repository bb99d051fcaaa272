"""The aggregator trusts no report, over real gRPC."""

import math

import grpc
import pytest

from mfu_agent.wire.connection import SERVICE, open_channel
from mfu_agent.wire.credentials import ClientCredentials
from tests.support.programs import program
from tests.support.reports import Script
from tests.support.servers import Aggregator, fetch

INVALID, EXHAUSTED = grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.RESOURCE_EXHAUSTED


def send(aggregator, *reports):
    """The status that the stream ends with, and its details."""
    with open_channel(aggregator.address, ClientCredentials()) as channel:
        data = [r if isinstance(r, bytes) else r.SerializeToString() for r in reports]
        call = channel.stream_stream(f"/{SERVICE}/Report")(iter(data), timeout=60)
        try:
            assert len(list(call)) == len(reports)
        except grpc.RpcError as error:
            return error.code(), error.details()
        return grpc.StatusCode.OK, ""


def changed(report, path, value):
    *parents, name = path.split(".")
    target = report
    for parent in parents:
        target = getattr(target, parent)
    if isinstance(value, dict):
        getattr(target, name).update(value)
    elif isinstance(value, list):
        getattr(target, name)[:] = value
    else:
        setattr(target, name, value)
    return report


_BAD = [
    ("totals.tokens", math.nan, INVALID),
    ("totals.used_clock_flops", math.inf, INVALID),
    ("totals.step_seconds", -1.0, INVALID),
    ("totals.model_flops", 1e300, INVALID),
    ("totals.throttle_seconds", [math.nan], INVALID),
    ("totals.throttle_seconds", [0.0] * 1000, INVALID),
    ("totals.phase_seconds", {"eval": -1.0}, INVALID),
    ("totals.phase_seconds", {"x" * 300: 1.0}, INVALID),
    ("totals.phase_seconds", {str(n): 1.0 for n in range(33)}, EXHAUSTED),
    ("acknowledged.tokens", 1e12, INVALID),
    ("activity.quiet_seconds", -math.inf, INVALID),
    ("identity.rank", 1, INVALID),
    ("identity.world_size", 2**31, INVALID),
    ("identity.run", "", INVALID),
    ("identity.hostname", "x" * 300, INVALID),
    ("profile.labels", {'a"b': "c"}, INVALID),
    ("profile.labels", {f"l{n}": "c" for n in range(9)}, EXHAUSTED),
    ("profile.boost_hertz", 5e-324, INVALID),
    ("profile.model", "x" * 100_000, EXHAUSTED),
]


def test_impossible_reports_get_a_status_are_counted_and_touch_no_other_run(aggregator):
    assert send(aggregator, Script("good").step().report())[0] == grpc.StatusCode.OK
    for path, value, code in _BAD:
        status, details = send(aggregator, changed(Script("bad").step().report(), path, value))
        assert (path, status) == (path, code)
        assert details
    assert send(aggregator, b"\xff\xff\xff")[0] == INVALID
    assert send(aggregator, bytes(2 << 20))[0] != grpc.StatusCode.OK
    [run] = aggregator.runs()
    assert (run["run"], run["tokens"], run["mfu"]) == ("good", 1000, pytest.approx(0.4))
    refused = aggregator.metrics().select("mfu_aggregator_refused_total")
    assert sum(sample.value for sample in refused) >= len(_BAD) + 1


def test_a_shrinking_total_is_refused_and_the_earlier_one_kept(aggregator):
    rank = Script().step()
    first = rank.report()
    status, details = send(aggregator, first, changed(rank.step().report(), "totals.tokens", 5))
    assert (status, "smaller than before" in details) == (INVALID, True)
    assert (aggregator.run()["steps"], aggregator.run()["tokens"]) == (1, 1000)


def test_floods_of_runs_ranks_and_launches_meet_their_limits(processes):
    aggregator = Aggregator(processes).start("--max-runs", 3, "--max-ranks", 6)
    send(aggregator, Script("good").step().report())
    send(aggregator, Script("ended").step().end().report())
    aggregator.wait_for_run(name="ended", state="finished")
    answers = [send(aggregator, Script(f"flood{n}", world=99).report()) for n in range(4)]
    assert [status == EXHAUSTED for status, _ in answers] == [False, False, True, True]
    assert "max-runs" in answers[-1][1]
    answers = [send(aggregator, Script("flood0", n, 99).report()) for n in range(1, 6)]
    assert [status == EXHAUSTED for status, _ in answers] == [False, False, False, True, True]
    assert "max-ranks" in answers[-1][1]
    assert aggregator.run("good")["mfu"] == pytest.approx(0.4)
    assert aggregator.metrics().value("mfu_aggregator_refused_total", reason="limit") == 4


def test_quotes_newlines_and_escape_codes_in_names_stay_text(processes, aggregator):
    name = 'a"} 1\nmfu_ratio{run="b\\\x1b[2J[red]é'
    rank = Script(name, model=name, gpu_uuid=name, unavailable_reason=name, labels={"team": name})
    rank.identity.hostname, rank.totals.phase_seconds[name] = name, 1.0
    send(aggregator, rank.step().report())
    assert aggregator.wait_for_run()["run"] == name
    metrics = aggregator.metrics()
    assert [sample.labels["run"] for sample in metrics.select("mfu_ratio")] == [name]
    assert metrics.value("mfu_gpu_sm_clock_hertz", run=name, hostname=name, UUID=name)
    check = processes.start(program("promtool"), "check", "metrics")
    check.stdin.write(fetch(f"{aggregator.url}/metrics").encode())
    check.finish()
    aggregator.process.wait_for_output("mfu_unavailable")
    assert "\x1b" not in aggregator.process.output
    assert all(line[:4].isdigit() for line in aggregator.process.output.splitlines())


def test_fields_from_a_newer_agent_are_ignored(aggregator):
    rank = Script(layout={"dp": 1, "future": 2}).step()
    rank.totals.throttle_seconds.append(1.0)
    unknown_field = b"\xfa\x07\x03new"
    assert (
        send(aggregator, rank.report().SerializeToString() + unknown_field)[0] == grpc.StatusCode.OK
    )
    assert aggregator.run()["info"]["layout"] == "dp=1"
    assert aggregator.metrics().value("mfu_ratio") == pytest.approx(0.4)
