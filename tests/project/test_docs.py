"""The manual's references equal the code, and the README's snippets run.

UPDATE_GOLDEN=1 writes the generated tables again.
"""

import dataclasses
import inspect
import os
import re
import shlex
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import mfu_agent
from mfu_agent.aggregator.diagnosis.kinds import KINDS
from mfu_agent.aggregator.prometheus.definitions import METRICS
from mfu_agent.cli import COMMANDS, main
from mfu_agent.cli.aggregator import command as aggregator_command
from mfu_agent.settings.table import JOB_OPTIONS
from mfu_agent.settings.thresholds import Settings
from mfu_agent.settings.variable import VARIABLES
from tests.profiles.traces import Rank
from tests.support.programs import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), ROOT / "CHANGELOG.md"]
CONFIGURATION = ROOT / "docs/configuration.md"


def check_table(page, heading, rows):
    table = "\n".join(["| " + " | ".join(heading) + " |", "|" + "---|" * len(heading)]) + "\n"
    pattern = re.compile(re.escape(table) + r"(\|.*\n)*")
    table += "".join("| " + " | ".join(row) + " |\n" for row in rows)
    if os.environ.get("UPDATE_GOLDEN"):
        page.write_text(pattern.sub(lambda _: table, page.read_text()))
    assert pattern.search(page.read_text())[0] == table


def test_the_metrics_reference_equals_the_code():
    rows = [
        (f"`{metric.name}`", metric.type, ", ".join(metric.labels), metric.help)
        for metric in METRICS.values()
    ]
    check_table(ROOT / "docs/metrics.md", ("Metric", "Type", "Labels", "Meaning"), rows)


def test_the_aggregators_settings_reference_equals_the_code():
    rows = [
        (
            f"`{p.opts[0]}`",
            f"{p.default:g}" if isinstance(p.default, int | float) else p.default,
            p.help,
        )
        for p in aggregator_command.params
    ]
    assert len(rows) > len(dataclasses.fields(Settings))
    check_table(CONFIGURATION, ("Flag", "Default", "Meaning"), rows)


def test_each_init_argument_is_documented_with_its_variable():
    assert list(inspect.signature(mfu_agent.init).parameters) == [o.setting for o in JOB_OPTIONS]
    documented = re.findall(r"^\| `(\w+)` \| `(MFU_AGENT_\w+)` \|", CONFIGURATION.read_text(), re.M)
    assert documented == [(option.setting, option.name) for option in JOB_OPTIONS]


def test_the_variables_in_the_code_are_those_in_the_manual():
    def names(files):
        return {
            name for f in files for name in re.findall(r"MFU_AGENT_[A-Z_]*[A-Z]\b", f.read_text())
        }

    derived = {param.envvar for param in aggregator_command.params}
    in_code = names((ROOT / "mfu_agent").rglob("*.py")) | (VARIABLES.keys() - derived)
    assert in_code <= names([CONFIGURATION])
    assert names(PAGES) <= in_code | derived


def test_the_findings_reference_equals_the_code():
    rows = [(f"`{k.name}`", k.severity, k.opens_when) for k in KINDS.values()]
    check_table(ROOT / "docs/runbook.md", ("Kind", "Severity", "Opens when"), rows)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


@pytest.mark.parametrize("name", ["", *COMMANDS])
def test_every_help_has_an_example(name):
    result = CliRunner().invoke(main, [*name.split(), "--help"])
    assert result.exit_code == 0
    assert re.search(rf"Examples?:\n.*(mfu-agent|mfu_agent) {name}", result.output, re.S)


def snippets(language, page=PAGES[0]):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


_AROUND_THE_SNIPPET = """
import torch, transformers
config = transformers.GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=64)
model = transformers.GPT2LMHeadModel(config)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loader = [torch.randint(64, (1, 1024))] * 5
"""


def test_the_guides_training_loop_gives_an_mfu(processes, nvml):
    [loop] = snippets("python", ROOT / "docs/attach.md")
    job = processes.python(
        _AROUND_THE_SNIPPET + loop, {**nvml.add(1).env, "CUDA_VISIBLE_DEVICES": "0"}
    )
    job.finish()
    job.wait_for_output("finished: 5 steps, 5,120 tokens")
    assert "MFU 0.0" in job.output


def test_the_readmes_commands_run(processes, aggregator, tmp_path):
    (tmp_path / "config.json").write_text(
        '{"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 64, '
        '"num_attention_heads": 2, "intermediate_size": 128, "vocab_size": 64}'
    )
    (rank := Rank()).mm(10)
    rank.write(tmp_path / "traces/rank0.json")
    lines = [shlex.split(line, comments=True) for s in snippets("sh") for line in s.splitlines()]
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    assert {words[1] for words in lines if words[:1] == ["make"]} <= set(targets)
    # Servers get a free port and a short life. `pip install` has a test of its own.
    extra = {"demo": ["--seconds", "1"], "top": ["--url", aggregator.url]}
    program = Path(sys.executable).with_name("mfu-agent")
    commands = [words[1:] for words in lines if words[:1] == ["mfu-agent"]]
    assert len(commands) >= 4
    for words in commands:
        if words[0] == "demo":
            words += ["--http", "127.0.0.1:0"]
        env = {"MFU_AGENT_GRPC": "127.0.0.1:0", "MFU_AGENT_PEAK_TFLOPS": 1}
        process = processes.start(program, *words, *extra.get(words[0], []), env=env)
        if words[0] == "aggregator":
            process.wait_for_output("takes reports on")
            process.terminate()
        assert process.wait(120) in ((0, 1) if words[0] == "doctor" else (0,)), process.output
        assert process.output
        assert "Traceback" not in process.output


_PIPELINED = """
import torch
class Engine:
    stages, stage, module = 1, 0, torch.nn.Linear(4, 4)
    def step(self): self.module(torch.ones(3, 4)).sum().backward()
    def save(self): pass
    def train(self):
        for _ in range(5): self.step(); self.save()
"""
_AROUND_THE_INTEGRATION = """
from mfu_agent.channel.messages import Layout
from mfu_agent.integrations.wrapping import as_phase, call_after, followed_by
from mfu_agent.safety.guard import guarded
from mfu_agent.safety.patches import MFU, STEPS, Patches, Target
from mfu_agent.torch_access.modules import WeakModules
from mfu_agent.trainer.job.libraries import Library
from mfu_agent.trainer.steps.sources import FROM_TRAINER
from mfu_agent.trainer.steps.step_source import StepSource
{}
from pipelined.engine import Engine
PATCHES.wrap_loaded(ON_IMPORT)
Engine().train()
"""


def test_the_manuals_new_framework_is_followed(processes, aggregator):
    (processes.folder / "pipelined").mkdir()
    (processes.folder / "pipelined/engine.py").write_text(_PIPELINED)
    code = re.findall(r"```python\n(.*?)```", (ROOT / "docs/contributing.md").read_text(), re.S)[0]
    processes.python(_AROUND_THE_INTEGRATION.format(code), aggregator.env).finish()
    run = aggregator.wait_for_run(state="finished", steps=5, tokens=15)
    assert (run["model_flops"], list(run["phase_seconds"])) == (15 * 2 * 2 * 16, ["checkpoint"])
