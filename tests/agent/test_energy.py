"""Energy is added up from a counter that can restart, or misread for a moment."""

import pytest

from mfu_agent.agent.accounting.energy import EnergyMeter

BASE = 500e6


@pytest.mark.parametrize(
    ("readings", "joules"),
    [
        ([BASE, BASE + 700, BASE + 1400], 1400),
        ([BASE, 0, BASE + 1400], 1400),
        ([BASE, 0.005, 0.005, 0.005, BASE + 2800], 2800),
        ([BASE, BASE - 3000, BASE + 1400], 1400),
        ([BASE, 4e12, BASE + 1400], 1400),
        ([0.005, BASE, BASE + 700], 700),
        ([BASE, BASE + 700, 100, 800], 1400),  # The driver was loaded again.
        ([BASE] * 600 + [BASE + 420e3], 420e3),  # The counter stood still, and caught up.
    ],
)
def test_only_energy_that_a_gpu_can_have_drawn_counts(readings, joules):
    meter = EnergyMeter()
    assert sum(meter.take(value, second) for second, value in enumerate(readings)) == joules
