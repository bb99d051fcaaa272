"""Training processes that a test drives one line at a time."""

import re

import psutil

from tests.support.processes import free_port, is_running, wait_for

_PUPPET = """
import os, sys, threading, time
import mfu_agent

def steps(count, tokens=1000, dt=0.05, **keywords):
    for _ in range(count):
        time.sleep(dt)
        mfu_agent.report_step(tokens, dt, **keywords)

def steps_until_told(tokens=1000, dt=0.05):
    import select
    while not select.select([0], [], [], 0)[0]:
        steps(1, tokens, dt)

def read_line():
    line = b""
    while (byte := os.read(0, 1)) not in (b"", b"\\n"):
        line += byte
    return line.decode()

while line := read_line():
    exec(eval(line))
"""
# 1,000 tokens in 0.05 s then make 400 TFLOP/s: an MFU of 0.4.
MEASURABLE = {"MFU_AGENT_FLOPS_PER_TOKEN": 2e10, "MFU_AGENT_PEAK_TFLOPS": 1000}
_ANNOUNCEMENT = re.compile(r"mfu_agent: run .+ is reported to \S+\n")
_SUMMARY = re.compile(
    r"mfu_agent: run .+ (finished|terminated|failed|left by rank 0): [\d,]+ steps.*\n"
)


def unusual_lines(output):
    """All but the two lines that rank 0 logs in every job that has a shared aggregator."""
    if _ANNOUNCEMENT.search(output):  # Either may follow a progress bar on its line.
        output = _SUMMARY.sub("", _ANNOUNCEMENT.sub("", output))
    return output.splitlines()


class Trainer:
    """Has `mfu_agent`, `steps(count, tokens, dt)` and `steps_until_told(tokens, dt)`."""

    def __init__(self, processes, env):
        self.process = processes.python(_PUPPET, env)
        self._marks = 0

    def tell(self, code):
        self.process.stdin.write(f"{code!r}\n".encode())
        self.process.stdin.flush()

    def do(self, code):
        """Returns when the code has run."""
        self._marks += 1
        self.tell(f"{code}\nprint('<{self._marks}>')")
        self.process.wait_for_output(f"<{self._marks}>")

    def finish(self, status=0):
        """Lets it exit, waits for its agent too, and returns the lines that they logged."""
        agents = self._agents()
        self.process.finish(status)
        wait_for(lambda: not any(map(is_running, agents)), 20, "the agent to exit")
        return self.lines()

    def lines(self):
        return [line for line in unusual_lines(self.process.output) if not line.startswith("<")]

    def agent(self):
        return wait_for(self._agents, what="an agent")[0]

    def _agents(self):
        return agents_of(self.process.pid)


def agents_of(pid):
    """The agents that watch that trainer, whether or not they are still its children."""
    return [
        process
        for process in psutil.process_iter(["cmdline"])
        if "mfu_agent.sidecar" in " ".join(words := process.info["cmdline"] or ())
        and str(pid) in words
        and is_running(process)
    ]


def start_job(processes, world_size, env, ranks=None):
    """The ranks of a one-node job, with the variables that torchrun would give them."""
    shared = {"WORLD_SIZE": world_size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    return [
        Trainer(processes, {**shared, "RANK": rank, "LOCAL_RANK": rank, **env})
        for rank in (range(world_size) if ranks is None else ranks)
    ]


def tell_all(trainers, code):
    for trainer in trainers:
        trainer.tell(code)


def finish_all(trainers):
    """Lets them exit together, and returns each one's log lines."""
    for trainer in trainers:
        trainer.do("pass")
    agents = [agent for trainer in trainers for agent in trainer._agents()]
    for trainer in trainers:
        trainer.process.stdin.close()
    wait_for(lambda: not any(map(is_running, agents)), 30, "the agents to exit")
    return [trainer.finish() for trainer in trainers]
