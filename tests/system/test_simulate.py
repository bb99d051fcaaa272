"""`mfu-agent simulate` delivers exact totals, or fails and says why."""

import json
from concurrent.futures import ThreadPoolExecutor

import grpc

from mfu_agent.wire import pb
from mfu_agent.wire.connection import SERVICE
from tests.support.processes import MFU_AGENT
from tests.support.servers import Aggregator


def test_simulate_gives_each_rank_a_connection_and_exact_totals(processes, aggregator):
    idle_files = aggregator.metrics().value("process_open_fds")
    flags = ("--address", aggregator.address, "--ranks", 100, "--runs", 2, "--seconds", 4, "--json")
    simulation = processes.start(*MFU_AGENT, "simulate", *flags)
    aggregator.wait_for_run(
        lambda _: aggregator.metrics().value("process_open_fds") >= idle_files + 100, "simulated-0"
    )
    outcome = json.loads(simulation.finish())
    assert outcome["sent"] == outcome["acknowledged"] >= 200
    runs = aggregator.runs()
    assert [(run["state"], run["simulated"]) for run in runs] == [("finished", True)] * 2
    assert sum(run["tokens"] for run in runs) == outcome["tokens"] == 3 * 8192 * 100


def test_simulate_fails_when_ranks_are_refused(processes):
    aggregator = Aggregator(processes).start("--max-ranks", 2)
    flags = ("--address", aggregator.address, "--ranks", 3, "--seconds", 1)
    assert "RESOURCE_EXHAUSTED" in processes.start(*MFU_AGENT, "simulate", *flags).finish(1)


def test_a_rank_whose_stream_breaks_with_an_internal_error_comes_back(processes):
    """gRPC gives that status to a write that is under way when the aggregator dies."""
    streams = []

    def report(requests, context):
        streams.append(context)
        if len(streams) == 1:
            context.abort(grpc.StatusCode.INTERNAL, "Internal error from Core")
        for request in map(pb.ReportRequest.FromString, requests):
            yield pb.ReportResponse(sequence=request.sequence).SerializeToString()

    methods = {"Report": grpc.stream_stream_rpc_method_handler(report)}
    server = grpc.server(
        ThreadPoolExecutor(2), [grpc.method_handlers_generic_handler(SERVICE, methods)]
    )
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        flags = ("--address", f"127.0.0.1:{port}", "--ranks", 1, "--seconds", 0.5, "--json")
        outcome = json.loads(processes.start(*MFU_AGENT, "simulate", *flags).finish())
    finally:
        server.stop(0)
    assert (outcome["delivered_ranks"], len(streams)) == (1, 2)
