"""Real aggregator and Prometheus processes, on loopback."""

import json
import urllib.parse
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from tests.support.processes import MFU_AGENT, free_port, wait_for
from tests.support.programs import program


def fetch(url, headers=None, context=None):
    """The body as text, past any proxy."""
    handlers = (urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context))
    request = urllib.request.Request(url, headers=headers or {})
    with urllib.request.build_opener(*handlers).open(request, timeout=60) as response:
        return response.read().decode()


def answers(url):
    try:
        return fetch(url) is not None
    except OSError:
        return False


class Metrics:
    def __init__(self, text):
        self.samples = [s for f in text_string_to_metric_families(text) for s in f.samples]

    def select(self, name, **labels):
        return [s for s in self.samples if s.name == name and labels.items() <= s.labels.items()]

    def value(self, name, **labels):
        """The one such series' value, or None."""
        found = self.select(name, **labels)
        assert len(found) <= 1, found
        return found[0].value if found else None


class Api:
    """Reads any aggregator: standalone, embedded or the demo's."""

    def __init__(self, url):
        self.url = url

    def metrics(self):
        return Metrics(fetch(f"{self.url}/metrics"))

    def runs(self):
        return json.loads(fetch(f"{self.url}/api/v1/runs"))["runs"]

    def run(self, name=None):
        """The run of that name, or the only one. {} if there is none."""
        runs = [run for run in self.runs() if name in (None, run["run"])]
        assert len(runs) <= 1, runs
        return runs[0] if runs else {}

    def wait_for_run(self, condition=bool, name=None, seconds=60, **fields):
        def check():
            run = self.run(name)
            return run and fields.items() <= run.items() and condition(run) and run

        return wait_for(check, seconds, lambda: f"{fields} in {self.runs()}")

    def wait_for_finding(self, kind, name=None, seconds=60):
        run = self.wait_for_run(lambda run: findings(run, kind), name, seconds)
        return findings(run, kind)[0]


def findings(run, kind):
    return [finding for finding in run["findings"] if finding["kind"] == kind]


def has_no_fault(run):
    """For a trainer that waits for its test's next line, and so may rightly be `paused`."""
    return run["findings"] == findings(run, "paused")


class Aggregator(Api):
    """`mfu-agent aggregator`. It can be stopped, and started again on the same ports."""

    def __init__(self, processes, host="127.0.0.1"):
        self._processes = processes
        self.address, self.http = f"{host}:{free_port()}", f"127.0.0.1:{free_port()}"
        self.env = {"MFU_AGENT_ADDRESS": self.address}
        super().__init__(f"http://{self.http}")

    def start(self, *flags, env=None, program=MFU_AGENT):
        command = (*program, "aggregator", "--grpc", self.address, "--http", self.http, *flags)
        self.process = self._processes.start(*command, env=env)
        self.process.wait_for_output("takes reports on")
        return self


class Prometheus:
    def __init__(self, processes, targets, **config):
        """Scrapes `targets` each second. `config` adds top-level keys, such as rule_files."""
        address = f"127.0.0.1:{free_port()}"
        self.url = f"http://{address}"
        folder = processes.folder / f"prometheus-{address[10:]}"
        folder.mkdir()
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "scrape_configs": [{"job_name": "mfu-agent", "static_configs": [{"targets": targets}]}],
            **config,
        }
        (folder / "prometheus.yml").write_text(json.dumps(config))
        self.process = processes.start(
            program("prometheus"),
            f"--config.file={folder / 'prometheus.yml'}",
            f"--storage.tsdb.path={folder / 'data'}",
            f"--web.listen-address={address}",
        )
        wait_for(lambda: answers(f"{self.url}/-/ready"), what=lambda: self.process.output)

    def query(self, expression, **parameters):
        """A list of (labels, value)."""
        query = urllib.parse.urlencode({"query": expression, **parameters})
        result = json.loads(fetch(f"{self.url}/api/v1/query?{query}"))["data"]["result"]
        return [(row["metric"], float(row["value"][1])) for row in result]

    def value(self, expression, **parameters):
        rows = self.query(expression, **parameters)
        assert len(rows) <= 1, rows
        return rows[0][1] if rows else None
