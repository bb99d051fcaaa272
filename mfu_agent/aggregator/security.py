"""The aggregator's certificates and secrets."""

from __future__ import annotations

import ssl
from dataclasses import dataclass, field

import grpc

from mfu_agent.address import is_loopback
from mfu_agent.wire.credentials import HTTP_TOKEN_VARIABLE, TOKEN_VARIABLE, read_pem


@dataclass(frozen=True)
class Security:
    token: str = field(default="", repr=False)
    http_token: str = field(default="", repr=False)
    grpc_tls: grpc.ServerCredentials | None = None
    http_tls: ssl.SSLContext | None = None

    def exposure(self, grpc_host: str, http_host: str) -> str:
        """A warning about what listens beyond loopback with neither TLS nor a secret, or ""."""
        bare = []
        if not (is_loopback(grpc_host) or self.token or self.grpc_tls):
            bare.append(f"gRPC on {grpc_host} (set {TOKEN_VARIABLE})")
        if not (is_loopback(http_host) or self.http_token or self.http_tls):
            bare.append(f"HTTP on {http_host} (set {HTTP_TOKEN_VARIABLE})")
        problem = "listening beyond loopback with no TLS and no secret"
        return f"{problem}: {' and '.join(bare)}" if bare else ""


def load_grpc_tls(cert: str, key: str, client_ca: str) -> grpc.ServerCredentials | None:
    """From file names. With `client_ca`, agents must show a certificate. Raises ValueError."""
    if load_tls("grpc", cert, key) is None:  # gRPC itself would only fail to bind.
        if client_ca:
            raise ValueError("--grpc-tls-client-ca needs --grpc-tls-cert and --grpc-tls-key.")
        return None
    pair = (read_pem(key, "--grpc-tls-key") or b"", read_pem(cert, "--grpc-tls-cert") or b"")
    authority = read_pem(client_ca, "--grpc-tls-client-ca")
    return grpc.ssl_server_credentials([pair], authority, require_client_auth=bool(authority))


def load_tls(side: str, cert: str, key: str) -> ssl.SSLContext | None:
    """Raises ValueError."""
    if not cert and not key:
        return None
    flags = f"--{side}-tls-cert and --{side}-tls-key"
    if not (read_pem(cert, f"--{side}-tls-cert") and read_pem(key, f"--{side}-tls-key")):
        raise ValueError(f"Give {flags} together.")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(cert, key, password="")
    except OSError as error:
        raise ValueError(
            f"{flags} are not a certificate and its unencrypted key: {error}"
        ) from None
    return context
