"""Gives a step's parts known lengths on the device, hides a wait and exposes it, and reads both."""

from __future__ import annotations

import time
from collections.abc import Iterator

from gpu_check.aggregator import running_aggregator
from gpu_check.figure import Figure, check, near
from gpu_check.rig import Rig

_FORWARD_SECONDS, _BACKWARD_SECONDS, _HOST_SECONDS = 0.05, 0.1, 0.075
_STEPS = 60  # A finding needs 5 s of steps, and then the agent samples the stack for 3 s.


def run(rig: Rig) -> Iterator[Figure]:
    torch, stream = rig.torch, rig.stream
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU()).to(rig.device)
    model[1].register_forward_hook(lambda *_: stream.keep_busy(_FORWARD_SECONDS))
    model[0].weight.register_hook(lambda _: stream.keep_busy(_BACKWARD_SECONDS))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    inputs = torch.ones(8, 64, device=rig.device)
    with running_aggregator() as aggregator:
        for case in ("hidden", "exposed"):
            aggregator.start_run(case, model, flops_per_token=1e9)
            for _ in range(_STEPS):
                model(inputs).sum().backward()
                optimizer.step()
                if case == "exposed":
                    stream.wait()
                time.sleep(_HOST_SECONDS)
                stream.wait()
            result = aggregator.finish_run(case)
            for part, seconds in (("forward", _FORWARD_SECONDS), ("backward", _BACKWARD_SECONDS)):
                measured = 1000 * result["step_parts"][part]
                yield near(f"{case}: {part}", measured, 1000 * seconds, 10, "ms", needs_gpu=False)
            found = [item for item in result["verdict"] if item["name"] == "host_code"]
            cost, wanted = sum(100 * item["cost"] for item in found), 100 / 3 * (case == "exposed")
            yield near(f"{case}: host_code's cost", float(cost), wanted, 5, "%", needs_gpu=False)
    yield check("the line is named", any("step_parts.py:" in item["advice"] for item in found))
