"""Checks that each aggregator is there and takes these credentials, without making a run."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import grpc

from mfu_agent.address import GRPC_PORT, split_addresses
from mfu_agent.agent.uplink import describe_error
from mfu_agent.cli.doctor.check import Check, fail, ok
from mfu_agent.settings.table import ADDRESS
from mfu_agent.wire.connection import call_metadata, open_channel, report_method
from mfu_agent.wire.credentials import ClientCredentials, read_client_credentials

_CHECK_PORT = f"check that this is its gRPC port ({GRPC_PORT} by default), not its HTTP port."


def check_aggregators(addresses: Sequence[str], timeout_seconds: float) -> Iterator[Check]:
    """Checks `addresses`, or those in MFU_AGENT_ADDRESS if none are given."""
    listed = ADDRESS.text()
    if not addresses and not listed:
        yield ok("MFU_AGENT_ADDRESS is not set, so each job's rank 0 hosts its own aggregator")
        return
    try:
        addresses = addresses or split_addresses(listed)
        credentials = read_client_credentials(os.environ)
    except ValueError:
        yield fail("The aggregator was not tried.", "Correct the variables above first.")
        return
    with ThreadPoolExecutor(16) as pool:
        yield from pool.map(lambda a: _check_aggregator(a, credentials, timeout_seconds), addresses)


def _check_aggregator(
    address: str, credentials: ClientCredentials, timeout_seconds: float
) -> Check:
    with open_channel(address, credentials) as channel:
        try:
            # A stream with no report in it is authenticated like any other, and leaves no run.
            metadata = call_metadata(credentials)
            list(report_method(channel)(iter(()), metadata=metadata, timeout=timeout_seconds))
        except grpc.RpcError as error:
            problem = describe_error(error).problem.rstrip(". ")
            return fail(
                f"{address} takes no reports: {problem}.",
                _remedy(error.code(), problem.lower(), credentials),
            )
    how = "over TLS" if credentials.tls else "without TLS"
    return ok(
        f"{address} takes reports, {how} and with {'the' if credentials.token else 'no'} token"
    )


def _remedy(code: grpc.StatusCode, problem: str, credentials: ClientCredentials) -> str:
    def mentions(*words: str) -> bool:
        return any(word in problem for word in words)

    if code == grpc.StatusCode.UNAUTHENTICATED:
        return "Set MFU_AGENT_TOKEN or MFU_AGENT_TOKEN_FILE to the aggregator's secret."
    if mentions("resolv", "dns"):
        return "Check the host's name in MFU_AGENT_ADDRESS."
    if mentions("refused"):
        return (
            "Check the port, and that `mfu-agent aggregator` runs there. For other hosts to "
            f"reach it, it needs --grpc 0.0.0.0:{GRPC_PORT}."
        )
    if code == grpc.StatusCode.DEADLINE_EXCEEDED or mentions(
        "timed out", "unreachable", "no route"
    ):
        return "Check the address, and any firewall or NetworkPolicy on the way."
    if code != grpc.StatusCode.UNAVAILABLE or mentions("http1", "http/1", "http2", "http/2"):
        return f"Something else answers there: {_CHECK_PORT}"
    if not credentials.tls:
        return f"If it uses TLS, set MFU_AGENT_TLS=1 or MFU_AGENT_TLS_CA. Otherwise {_CHECK_PORT}"
    if mentions("peer name", "hostname"):
        return "Use the name on its certificate, or give that in MFU_AGENT_TLS_SERVER_NAME."
    if mentions("certificate_verify_failed"):
        return "Set MFU_AGENT_TLS_CA to the authority behind its certificate."
    return (
        "If it wants a client certificate, set MFU_AGENT_TLS_CERT and MFU_AGENT_TLS_KEY. If it "
        "has no TLS, unset the MFU_AGENT_TLS variables."
    )
