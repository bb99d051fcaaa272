"""Names are looked up by the system's resolver, unless the user chooses gRPC's own."""

import pytest

from tests.support.processes import MFU_AGENT
from tests.support.trainers import Trainer

# gRPC's own resolver, c-ares, then logs each name that it looks up.
TRACED = {"GRPC_TRACE": "cares_resolver", "MFU_AGENT_GRPC_VERBOSITY": "debug"}


@pytest.mark.parametrize("chosen", [None, "ares"])
def test_the_resolver_is_native_by_default_and_the_trainer_is_untouched(
    processes, aggregator, chosen
):
    address = aggregator.address.replace("127.0.0.1", "localhost")
    env = {**TRACED, "MFU_AGENT_ADDRESS": address, "GRPC_DNS_RESOLVER": chosen}
    doctor = processes.start(*MFU_AGENT, "doctor", env=env)
    trainer = Trainer(processes, env)
    trainer.do(f"steps(2); assert os.environ.get('GRPC_DNS_RESOLVER') == {chosen!r}")
    trainer.finish()
    aggregator.wait_for_run(steps=2)
    doctor.wait_for_output(f"{address} takes reports")
    for process in (trainer.process, doctor):
        assert ("c-ares resolver" in process.output) == (chosen == "ares"), process.output
