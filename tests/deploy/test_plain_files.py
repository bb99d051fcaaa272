"""The files for sites with no Kubernetes, the examples and the runbook."""

import json
import re
import sys

import pytest
import yaml

from mfu_agent.aggregator.diagnosis.kinds import KINDS
from mfu_agent.cli import demo
from tests.deploy.alertmanager import INHIBITION
from tests.deploy.chart import ALERTS, CHART, WARNINGS, succeed
from tests.support.programs import ROOT, program

GENERATED = ("prometheus/rules.yml", "grafana/alerting.yml", "grafana/dashboard.json")
COMPOSE = ROOT / "examples/compose"


def generate(processes, *flags):
    script, output = ROOT / "deploy/generate.py", processes.folder
    helm = program("helm")
    return processes.start(sys.executable, script, f"--helm={helm}", f"--output={output}", *flags)


def test_the_plain_files_are_current(processes, tmp_path):
    generate(processes).finish()
    for name in GENERATED:
        made, shipped = (tmp_path / name).read_text(), (ROOT / "deploy" / name).read_text()
        assert made == shipped, "run deploy/generate.py"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_site_gets_plain_files_with_its_own_values(processes, tmp_path, encoding):
    lines = ["alerts:", "  floor: 0.31", '  selector: job="gpus"', "  labels: {site: 'a: \"b\"'}"]
    (tmp_path / "site.yaml").write_text("\r\n".join(lines), encoding=encoding)
    generate(processes, f"--values={tmp_path / 'site.yaml'}").finish()
    succeed("promtool", "check", "rules", tmp_path / GENERATED[0])
    text = (tmp_path / GENERATED[0]).read_text()
    assert "< 0.31" in text and 'job="gpus"' in text and 'job="mfu-agent"' not in text
    for name in GENERATED[:2]:
        rules = yaml.safe_load((tmp_path / name).read_text())["groups"][-1]["rules"]
        assert {rule["labels"]["site"] for rule in rules} == {'a: "b"'}


def test_alerts_link_to_the_runbook_only_where_a_site_has_published_it(processes, tmp_path):
    (tmp_path / "site.yaml").write_text("alerts: {runbookUrl: 'https://example.org/runbook'}")
    generate(processes, f"--values={tmp_path / 'site.yaml'}").finish()
    for name in GENERATED[:2]:
        assert "runbook_url" not in (ROOT / "deploy" / name).read_text()
        rules = yaml.safe_load((tmp_path / name).read_text())["groups"][-1]["rules"]
        links = {rule["annotations"]["runbook_url"] for rule in rules}
        assert "https://example.org/runbook#mfugputhrottled" in links
        for rule in rules:
            entry = (rule.get("alert") or rule["title"]).removesuffix("Warning").lower()
            assert rule["annotations"]["runbook_url"] == f"https://example.org/runbook#{entry}"


def test_a_sites_mistyped_value_is_named(processes, tmp_path):
    (tmp_path / "site.yaml").write_text("alerts: {flor: 0.3}")
    output = generate(processes, f"--values={tmp_path / 'site.yaml'}").finish(status=1)
    assert "flor" in output and "Traceback" not in output


def test_the_example_prometheus_configuration_loads_the_rules():
    output = succeed("promtool", "check", "config", ROOT / "examples/prometheus.yml")
    assert "1 rule files found" in output


def test_the_inhibition_rules_name_only_alerts_that_exist():
    assert set(re.findall(r"Mfu[A-Z]\w+", INHIBITION.read_text())) <= {*ALERTS, *WARNINGS}


def test_the_compose_file_joins_the_demo_prometheus_and_grafana(tmp_path):
    services = yaml.safe_load((COMPOSE / "compose.yaml").read_text())["services"]
    mounts = [volume.split(":") for s in services.values() for volume in s.get("volumes", ())]
    files = {inside: (COMPOSE / outside).read_text() for outside, inside, _ in mounts}
    for name in ("prometheus.yml", "rules.yml"):
        (tmp_path / name).write_text(files[f"/etc/prometheus/{name}"])
    succeed("promtool", "check", "config", tmp_path / "prometheus.yml")

    _, port = demo.command.make_context("demo", services["demo"]["command"][1:]).params["http"]
    assert f"[demo:{port}]" in files["/etc/prometheus/prometheus.yml"]
    assert all(port.startswith("127.0.0.1:") for s in services.values() for port in s["ports"])

    def provisioned(kind):
        return yaml.safe_load(files[f"/etc/grafana/provisioning/{kind}/mfu-agent.yml"])

    (source,) = provisioned("datasources")["datasources"]
    for rule in provisioned("alerting")["groups"][0]["rules"]:
        assert rule["data"][0]["datasourceUid"] == source["uid"]
    folder = provisioned("dashboards")["providers"][0]["options"]["path"]
    assert json.loads(files[f"{folder}/mfu-agent.json"])["uid"] == "mfu-agent"


def test_the_runbook_has_an_entry_for_each_alert_and_finding():
    text = (ROOT / "docs/runbook.md").read_text()
    assert set(ALERTS) <= set(re.findall(r"^### (\w+)$", text, re.MULTILINE))
    entries = re.findall(r"^\| `(\w+)` \|", text, re.MULTILINE)
    assert set(KINDS) <= set(entries)


def test_the_docs_give_each_alerts_wait_and_severity_as_the_chart_does():
    text = (ROOT / "docs/deployment.md").read_text().replace("the finding's", "finding")
    rules = yaml.safe_load((CHART / "values.yaml").read_text())["alerts"]["rules"]
    rows = re.findall(r"^\| `(Mfu\w+)` \| (\w+) \| (\w+) \|", text, re.MULTILINE)
    assert rows == [(name, rule["for"], rule["severity"]) for name, rule in rules.items()]
