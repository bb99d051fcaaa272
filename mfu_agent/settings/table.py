"""The variables of a job, of its agents, and of the commands."""

from __future__ import annotations

from typing import Any

from mfu_agent.address import HTTP_PORT, split_address
from mfu_agent.settings.parsers import (
    addresses,
    count,
    labels,
    one_of,
    positive,
    short_text,
    switch,
    tflops,
)
from mfu_agent.settings.variable import Variable

_precision = one_of(
    *("fp32", "tf32", "fp16", "bf16", "fp8", "fp4"),
    float32="fp32",
    float16="fp16",
    bfloat16="bf16",
    mxfp8="fp8",
    nvfp4="fp4",
)
ADDRESS = Variable("address", addresses, "")
OWNER = Variable("owner", short_text, "")
# These are arguments of `init` too, and `Options` has their defaults.
JOB_OPTIONS: tuple[Variable[Any], ...] = (
    Variable("model", lambda model: model, None),  # The inspection says what is wrong with it.
    Variable("seq_len", count, None),
    Variable("flops_per_token", positive, None),
    Variable("token_scope", one_of("replica", "global"), None),
    Variable("model_parallel_size", count, None),
    Variable("precision", _precision, None),
    Variable("peak_tflops", tflops, None),
    Variable("run", short_text, None),
    ADDRESS,
    Variable("attention", one_of("mask", "half", "full"), None),
    Variable("straggler", switch, None),
    OWNER,
    Variable("labels", labels, None),
    Variable("observe", switch, None),
)

# `mfu-agent run` sets it to "run:PID", with the id of the command's own process.
ATTACH = Variable("attach", lambda text: text.startswith("run") or switch(text), False)
PROFILE = Variable("profile", count, 0)  # The step that `run --profile` names.
DISABLE = Variable("disable", switch, False, if_wrong=True)
DEBUG = Variable("debug", switch, False)
STACKS = Variable("stacks", switch, True, if_wrong=False)  # And the messages of exceptions.
DEVICES = Variable("devices", str, "")
RECORDS = Variable("records", str, "")
HTTP = Variable("http", lambda text: split_address(text, HTTP_PORT), ("127.0.0.1", HTTP_PORT))
GRPC_VERBOSITY = Variable("grpc_verbosity", str, "NONE")

TLS = Variable("tls", switch, False, if_wrong=True)
TLS_CA = Variable("tls_ca", str, "")
TLS_CERT = Variable("tls_cert", str, "")
TLS_KEY = Variable("tls_key", str, "")
TLS_SERVER_NAME = Variable("tls_server_name", str, "")
# Each of these secrets can also be in a file, which the variable NAME_FILE names.
TOKEN = Variable("token", str, "")
HTTP_TOKEN = Variable("http_token", str, "")
WEBHOOK_URL = Variable("webhook_url", str, "")
