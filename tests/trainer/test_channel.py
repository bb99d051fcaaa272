"""The shared memory shows a reader only whole records, however far behind it is."""

import pytest

from mfu_agent.channel.memory import RING_RECORD, RING_SLOTS, Channel
from mfu_agent.channel.messages import Layout, RankSetup, StepTotals, TrainerStatus, Workload


@pytest.fixture
def channel():
    return Channel()


def totals(step):
    return StepTotals(step, step * 10.0, step * 0.5, ended_at=100.0 + step)


@pytest.mark.parametrize("steps", [0, 1, 2, 1000, RING_SLOTS, RING_SLOTS + 1, 3 * RING_SLOTS + 77])
def test_the_newest_step_is_found_after_any_number_of_laps(channel, steps):
    for step in range(1, steps + 1):
        channel.write_step(totals(step))
    for seen in {0, steps // 2, steps}:
        assert channel.newest_step(seen) == steps


def test_a_step_of_which_any_byte_has_not_arrived_is_not_read(channel):
    channel.write_step(totals(1))
    for offset in range(RING_RECORD.size, 2 * RING_RECORD.size):
        channel.memory[offset] ^= 0x10
        assert channel.read_slot(1) is None
        channel.memory[offset] ^= 0x10
    unpadded = [own.rstrip(b"\0") if type(own) is bytes else own for own in channel.read_slot(1)]
    assert unpadded == list(totals(1))


def test_a_half_written_message_leaves_the_one_before(channel):
    channel.status.write(TrainerStatus(phase="first"))
    channel.status.write(TrainerStatus(phase="second"))
    channel.memory[channel.memory.find(b"second")] ^= 1
    assert Channel(channel.fd).status.read() == TrainerStatus(phase="first")


def test_a_nested_message_arrives_with_its_types(channel):
    channel.setup.write(RankSetup(workload=Workload(layout=Layout(4, {"tp": 4}))))
    assert Channel(channel.fd).setup.read().workload.layout.sizes == {"tp": 4}
