"""Runs `mfu-agent doctor --json`, and reads its answer."""

import json

from tests.support.processes import MFU_AGENT


class Diagnosis:
    def __init__(self, processes, *arguments, env, status, program=MFU_AGENT):
        self.output = processes.start(*program, "doctor", "--json", *arguments, env=env).finish(
            status
        )
        # The progress bar, which goes to standard error, comes first.
        self.document = json.loads(self.output[self.output.index("{\n") :])
        assert self.document["ok"] == (status == 0)
        for check in self.document["checks"]:
            assert bool(check["remedy"]) == (check["status"] != "ok"), check

    def said(self, status, section):
        """Each such check's message and remedy, as one line."""
        return [
            f"{check['message']} {check['remedy']}".strip()
            for check in self.document["checks"]
            if (check["status"], check["section"]) == (status, section)
        ]

    def assert_said(self, status, section, *expected):
        """One check for each of `expected`, in order. "..." stands for any text."""
        lines = self.said(status, section)
        assert len(lines) == len(expected), lines
        for line, parts in zip(lines, expected, strict=True):
            assert all(part in line for part in parts.split("...")), line
