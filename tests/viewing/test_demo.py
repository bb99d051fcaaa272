"""What `mfu-agent demo` shows, piped and in a terminal."""

import re
import signal

import pytest

from tests.support.processes import MFU_AGENT
from tests.support.servers import Api


@pytest.mark.slow
def test_piped_it_prints_its_url_live_figures_and_both_faults(processes):
    demo = processes.start(*MFU_AGENT, "demo", "--seconds", 600, "--http", "127.0.0.1:0")
    demo.wait_for_output("MFU 4")
    first, second = demo.output.splitlines()[:2]
    assert "simulated H100s" in first
    assert Api(re.search(r"Status page: (\S+)", second)[1]).run("demo-simulated")["simulated"]

    demo.wait_for_output("GPU overheating (throttled): rank 5, sim-node1", 120)
    demo.wait_for_output("for the data loader, on rank 2 (sim-node0)", 120)
    demo.send_signal(signal.SIGINT)
    text = demo.finish()
    assert "run demo-simulated finished" in text.splitlines()[-1]
    assert "Raise the loader's num_workers from 2 to 3" in " ".join(
        text.split("finished")[-1].split()
    )
    assert re.search(r"^[12]\. Waiting for input costs \d+%", text, re.M)
    assert "\x1b" not in text and "throttled (critical)" not in text  # The aggregator's log line.


def test_in_a_terminal_it_is_live_until_ctrl_c(terminal):
    screen = terminal("demo", "--seconds", 600, "--http", "127.0.0.1:0")
    screen.wait_for("simulated H100s", "Status page: http://127.0.0.1:", "MFU 4", "sim-node1  4:")
    screen.press("\x03")
    screen.finish()
    assert b"run demo-simulated finished" in screen.written


def test_it_stops_by_itself(terminal):
    screen = terminal("demo", "--seconds", 1, "--http", "127.0.0.1:0")
    screen.finish()
    assert b"run demo-simulated finished" in screen.written
