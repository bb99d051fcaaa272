"""The tests' own tools work however the suite was started."""

import signal

import pytest


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGQUIT, signal.SIGHUP])
def test_a_child_gets_a_signal_that_the_suite_was_started_ignoring(processes, number):
    before = signal.signal(number, signal.SIG_IGN)
    try:
        child = processes.start("sh", "-c", "ulimit -c 0; echo ready; exec sleep 60")
        assert signal.getsignal(number) == signal.SIG_IGN
    finally:
        signal.signal(number, before)
    child.wait_for_output("ready")
    child.send_signal(number)
    assert child.wait(20) == -number
