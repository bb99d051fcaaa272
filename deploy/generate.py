"""Writes the plain Prometheus and Grafana files from the Helm chart, their one source."""

from __future__ import annotations

import json
import subprocess
from collections.abc import Sequence
from pathlib import Path

import click
import yaml

DEPLOY = Path(__file__).resolve().parent
_CHART = DEPLOY.parent / "helm/mfu-agent"
_HEADER = "# Made by deploy/generate.py from helm/mfu-agent. Change the chart or its values.\n"
_WANTED = "prometheusRule.enabled=true,dashboard.enabled=true,grafanaAlerts.enabled=true"
_PLAIN_SITE = {"alerts": {"selector": 'job="mfu-agent"'}}


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.Node:
        return self.represent_scalar("tag:yaml.org,2002:str", text, "|" if "\n" in text else None)


_Dumper.add_representer(str, _Dumper.represent_text)


def plain_files(helm: str, values: Sequence[Path] = ()) -> dict[str, str]:
    """Each file's text, by its path under deploy/."""
    command = [helm, "template", "mfu-agent", str(_CHART), "--values=-", f"--set={_WANTED}"]
    command += [f"--values={path}" for path in values]
    try:
        done = subprocess.run(
            command, input=json.dumps(_PLAIN_SITE), capture_output=True, text=True, check=False
        )
    except OSError as error:
        raise click.ClickException(f"Can't run {helm}: {error.strerror}. Set --helm.") from None
    if done.returncode:
        raise click.ClickException(done.stderr.strip().removeprefix("Error: "))
    resources = [resource for resource in yaml.safe_load_all(done.stdout) if resource]
    rules = next(r["spec"] for r in resources if r["kind"] == "PrometheusRule")
    rules_text = yaml.dump(rules, Dumper=_Dumper, sort_keys=False, width=1000)
    data = {name: text for r in resources for name, text in r.get("data", {}).items()}
    return {
        "prometheus/rules.yml": _HEADER + rules_text,
        "grafana/alerting.yml": _HEADER + data["mfu-agent.yaml"],
        "grafana/dashboard.json": json.dumps(json.loads(data["mfu-agent.json"]), indent=2) + "\n",
    }


@click.command()
@click.option(
    "--values",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A file of chart values.",
)
@click.option("--output", type=click.Path(file_okay=False, path_type=Path), default=DEPLOY)
@click.option("--helm", default="helm", show_default=True)
def main(values: tuple[Path, ...], output: Path, helm: str) -> None:
    """Write the rules, the dashboard and Grafana's alerts. It needs Helm and PyYAML.

    \b
    Example:
      python deploy/generate.py --values site.yaml --output site/
    """
    for name, text in plain_files(helm, values).items():
        (output / name).parent.mkdir(parents=True, exist_ok=True)
        (output / name).write_text(text, encoding="utf-8")
        click.echo(output / name)


if __name__ == "__main__":
    main()
