"""Parses and formats HOST:PORT, where the host is a name, or an IPv4 or IPv6 address."""

from __future__ import annotations

GRPC_PORT = 9470
HTTP_PORT = 9471


def split_address(text: str, default_port: int = GRPC_PORT) -> tuple[str, int]:
    """Returns the host, without brackets, and the port. A ValueError starts with "must be"."""
    text = text.strip().removeprefix("dns:///")
    if text.startswith("["):
        host, _, rest = text[1:].partition("]")
        port = rest.removeprefix(":")
    elif text.count(":") > 1 and "/" not in text:
        host, port = text, ""
    else:
        host, _, port = text.partition(":")
    port = port or str(default_port)
    if not host or not all(c.isascii() and (c.isalnum() or c in "-._:%") for c in host):
        raise ValueError("must be HOST:PORT, such as mfu.example.org:9470 or [::1]:9470")
    if not (port.isascii() and port.isdigit() and int(port) < 65536):
        raise ValueError("must be HOST:PORT, with no scheme and a port up to 65535")
    return host, int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_addresses(text: str) -> list[str]:
    """The addresses of a comma-separated list, each as HOST:PORT."""
    parts = text.replace(",", " ").split() or [""]
    return [join_address(*split_address(part)) for part in parts]


def is_loopback(host: str) -> bool:
    is_numeric = host.replace(".", "").isdigit()
    return host in ("localhost", "::1") or (is_numeric and host.startswith("127."))
