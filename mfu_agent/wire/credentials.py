"""Reads secrets and TLS files from the environment. No message here ever holds a secret."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field

TOKEN_VARIABLE = "MFU_AGENT_TOKEN"
HTTP_TOKEN_VARIABLE = "MFU_AGENT_HTTP_TOKEN"
_MAX_TOKEN_LENGTH = 4096
_MAX_FILE_MB = 4  # A bundle of all public certificate authorities is under 1 MB.


@dataclass(frozen=True)
class ClientCredentials:
    """The token and TLS settings that an agent connects with."""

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
    """Reads a secret from `path`, $`variable`_FILE or $`variable`, the first that is set."""
    path = path or environ.get(f"{variable}_FILE", "").strip()
    if path:
        variable = f"{variable}_FILE"
        token = _read_text(path, variable).strip()
        if not token:
            raise ValueError(f"The secret's file ({variable}) is empty.")
    else:
        token = environ.get(variable, "").strip()
    if not (token.isascii() and token.isprintable()):
        raise ValueError(f"The secret ({variable}) must be one line of printable ASCII.")
    if len(token) > _MAX_TOKEN_LENGTH:
        raise ValueError(f"The secret ({variable}) is over {_MAX_TOKEN_LENGTH} characters long.")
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
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(_MAX_FILE_MB * 2**20 + 1)
    except OSError as error:
        # The path is left out: it may be the secret itself, put in the wrong variable.
        raise ValueError(
            f"The file that {setting} names can't be read: {error.strerror}."
        ) from None
    if len(data) > _MAX_FILE_MB * 2**20:
        raise ValueError(f"The file that {setting} names is over {_MAX_FILE_MB} MB.")
    encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    return data.decode(encoding, "replace")
