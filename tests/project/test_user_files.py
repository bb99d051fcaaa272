"""Every file that a user names is read within limits, and a wrong one gets a clear message."""

import json

import pytest
from click.testing import CliRunner

from mfu_agent.cli import main
from mfu_agent.wire.credentials import read_client_credentials

LLAMA = {"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 64}
LLAMA |= {"num_attention_heads": 2, "intermediate_size": 128, "vocab_size": 64}
LISTEN = ("aggregator", "--grpc", "127.0.0.1:0", "--http", "127.0.0.1:0")
DEVICES, CONFIG = ("devices", "--devices"), ("flops", "--seq-len", "8")
COMMANDS = [
    DEVICES,
    CONFIG,
    ("top", "--url", "https://127.0.0.1:0", "--ca"),
    *((*LISTEN, flag) for flag in ("--token-file", "--http-token-file")),
    *((*LISTEN, flag) for flag in ("--grpc-tls-cert", "--http-tls-cert")),
]
VARIABLES = ["MFU_AGENT_TOKEN_FILE", "MFU_AGENT_TLS_CA", "MFU_AGENT_TLS_CERT", "MFU_AGENT_TLS_KEY"]


@pytest.fixture(params=["huge", "endless", "folder", "missing", "unknown home"])
def unusable(request, tmp_path):
    """A path, and the cause that a message must give."""
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(2**36)  # It is sparse.
    (tmp_path / "config.json").mkdir()
    return {
        "huge": (str(tmp_path / "huge"), " MB"),
        "endless": ("/dev/zero", " MB"),
        "folder": (str(tmp_path), "Is a directory"),
        "missing": (str(tmp_path / "missing"), "No such file"),
        "unknown home": ("~no-such-user/file", "No such file"),
    }[request.param]


def refusal(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert isinstance(result.exception, SystemExit), result.exception
    assert len(result.output) < 600
    return result.output


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: f"{command[0]} {command[-1]}")
def test_a_command_says_why_it_cannot_use_a_file(command, unusable):
    path, cause = unusable
    assert cause in refusal(*command, path)


@pytest.mark.parametrize("variable", VARIABLES)
def test_an_agent_says_why_it_cannot_use_a_credential(variable, unusable):
    path, cause = unusable
    with pytest.raises(ValueError, match=f"{variable} .*{cause}"):
        read_client_credentials({variable: path})


def test_a_long_token_is_refused_without_being_shown(tmp_path):
    (tmp_path / "token").write_text("s3cret" * 1000)
    with pytest.raises(ValueError, match="over 4096 characters") as caught:
        read_client_credentials({"MFU_AGENT_TOKEN_FILE": str(tmp_path / "token")})
    assert "s3cret" not in str(caught.value)


def nested(depth):
    return "[" * depth + "]" * depth


@pytest.mark.parametrize(
    ("command", "value", "cause"),
    [
        (DEVICES, nested(200_000), "nested too deeply"),
        (DEVICES, nested(500), "sm_count must be a positive number"),
        (DEVICES, "9" * 400, "sm_count is too large"),
        (DEVICES, "9" * 100_000, "sm_count is too large"),
        (DEVICES, "1e300", "sm_count is too large"),
        (DEVICES, "NaN", "sm_count must be a positive number"),
        (CONFIG, nested(200_000), "nested too deeply"),
        (CONFIG, nested(500), "nested too deeply"),
        (CONFIG, "9" * 50, "hidden_size is too large"),
        (CONFIG, "9" * 100_000, "over 100 digits"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_extreme_json_values_are_refused_by_cause(tmp_path, command, value, cause):
    config, devices = {**LLAMA, "hidden_size": "?"}, [{"id": "T4", "sm_count": "?"}]
    file = tmp_path / "file.json"
    file.write_text(json.dumps(config if command == CONFIG else devices).replace('"?"', value))
    assert cause in refusal(*command, file)
