"""gRPC options and statuses for both ends, and an agent's choice of shard."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Sequence
from typing import Any

import grpc

from mfu_agent.wire import pb
from mfu_agent.wire.credentials import ClientCredentials
from mfu_agent.wire.vocabulary import MAX_REPORT_BYTES

# gRPC's own resolver knows only DNS and /etc/hosts, and some clusters' node names come from other
# NSS sources. gRPC reads this once, for the first channel or server. Trainers never import `wire`.
os.environ.setdefault("GRPC_DNS_RESOLVER", "native")

SERVICE = "mfu_agent.wire.v1.TelemetryService"
HEALTH_SERVICE = "grpc.health.v1.Health"
# How the aggregator ends a stream, by reason.
REFUSAL_STATUS = {
    "unauthenticated": grpc.StatusCode.UNAUTHENTICATED,
    "invalid": grpc.StatusCode.INVALID_ARGUMENT,
    "unreadable": grpc.StatusCode.INVALID_ARGUMENT,
    "limit": grpc.StatusCode.RESOURCE_EXHAUSTED,
    "other_job": grpc.StatusCode.PERMISSION_DENIED,
    "superseded": grpc.StatusCode.ABORTED,
}

# Agents send no keepalive pings: reports and their answers already show that a connection works.
_CLIENT_OPTIONS = (
    ("grpc.enable_http_proxy", 0),  # gRPC would use http_proxy even for loopback.
    ("grpc.use_local_subchannel_pool", 1),  # A connection for each channel.
    ("grpc.enable_retries", 0),
    ("grpc.enable_channelz", 0),
    ("grpc.http2.bdp_probe", 0),
    ("grpc.service_config_disable_resolution", 1),
)
SERVER_OPTIONS = (
    ("grpc.so_reuseport", 0),  # Otherwise a second server could share the port unnoticed.
    # Above the limit on a report, so that most oversized ones reach us and are counted.
    ("grpc.max_receive_message_length", 16 * MAX_REPORT_BYTES),
    ("grpc.max_concurrent_streams", 256),
    ("grpc.server.max_pending_requests", 100_000),  # A whole fleet may reconnect at once.
    ("grpc.server.max_pending_requests_hard_limit", 100_000),
    ("grpc.enable_channelz", 0),
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    ("grpc.keepalive_time_ms", 300_000),  # Frees the connections of hosts that died.
    ("grpc.keepalive_timeout_ms", 60_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.max_connection_idle_ms", 120_000),
)


def open_channel(address: str, credentials: ClientCredentials, api: Any = grpc) -> Any:
    """Opens a channel that shares no connection. `api` is `grpc` or `grpc.aio`."""
    target, options = f"dns:///{address}", list[tuple[str, Any]](_CLIENT_OPTIONS)
    if not credentials.tls:
        return api.insecure_channel(target, options)
    if credentials.server_name:
        options.append(("grpc.ssl_target_name_override", credentials.server_name))
    tls = grpc.ssl_channel_credentials(credentials.ca, credentials.key, credentials.cert)
    return api.secure_channel(target, tls, options)


def report_method(channel: Any) -> Any:
    return channel.stream_stream(
        f"/{SERVICE}/Report",
        request_serializer=pb.ReportRequest.SerializeToString,
        response_deserializer=pb.ReportResponse.FromString,
    )


def call_metadata(credentials: ClientCredentials) -> tuple[tuple[str, str], ...]:
    return (("authorization", f"Bearer {credentials.token}"),) if credentials.token else ()


def pick_shard(run: str, addresses: Sequence[str]) -> str:
    """Rendezvous hashing: order doesn't matter, and a new shard takes only its share of runs."""
    return max(addresses, key=lambda a: hashlib.sha256(f"{a} {run}".encode()).digest())
