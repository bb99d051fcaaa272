"""Reads secrets and TLS files from the environment. No message here ever holds a secret."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

TOKEN_VARIABLE = "MFU_AGENT_TOKEN"
HTTP_TOKEN_VARIABLE = "MFU_AGENT_HTTP_TOKEN"


@dataclass(frozen=True)
class ClientCredentials:
    """What an agent needs to be let in."""

    token: str = field(default="", repr=False)
    tls: bool = False
    ca: bytes | None = None
    cert: bytes | None = None
    key: bytes | None = field(default=None, repr=False)
    server_name: str = ""


def read_client_credentials(environ: Mapping[str, str]) -> ClientCredentials:
    """Raises ValueError, naming the variable that is wrong."""
    ca, cert, key = (
        read_pem(environ.get(name, ""), name)
        for name in ("MFU_AGENT_TLS_CA", "MFU_AGENT_TLS_CERT", "MFU_AGENT_TLS_KEY")
    )
    if bool(cert) != bool(key):
        raise ValueError("Set MFU_AGENT_TLS_CERT and MFU_AGENT_TLS_KEY together.")
    switch = environ.get("MFU_AGENT_TLS", "").strip().lower()
    return ClientCredentials(
        token=read_token(environ, TOKEN_VARIABLE),
        tls=bool(ca or cert) or switch not in ("", "0", "false", "no", "off"),
        ca=ca,
        cert=cert,
        key=key,
        server_name=environ.get("MFU_AGENT_TLS_SERVER_NAME", "").strip(),
    )


def read_token(environ: Mapping[str, str], variable: str, path: str = "") -> str:
    """The secret in the file at `path` or at $`variable`_FILE, else in $`variable`, else ""."""
    path = path or environ.get(f"{variable}_FILE", "").strip()
    if path:
        variable = f"{variable}_FILE"
        token = _read_text(path, variable).strip()
        if not token:
            raise ValueError(f"The secret's file ({variable}) is empty.")
    else:
        token = environ.get(variable, "").strip()
    if not (token.isascii() and token.isprintable()) or len(token) > 4096:
        raise ValueError(f"The secret ({variable}) must be one line of printable ASCII.")
    return token


def read_pem(path: str, setting: str) -> bytes | None:
    if not path.strip():
        return None
    text = _read_text(path.strip(), setting)
    if "-----BEGIN " not in text:
        raise ValueError(f"The file that {setting} names is not in PEM format.")
    return text.encode()


def _read_text(path: str, setting: str) -> str:
    try:
        data = Path(path).expanduser().read_bytes()
    except OSError as error:
        # The path is left out: it may be the secret itself, put in the wrong variable.
        raise ValueError(
            f"The file that {setting} names can't be read: {error.strerror}."
        ) from None
    encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    return data.decode(encoding, "replace")
