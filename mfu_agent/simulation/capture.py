"""What a profile of the simulated job would show."""

from __future__ import annotations

from mfu_agent.agent.captures import CaptureWatch
from mfu_agent.wire import pb

_FIRST_STEP, _STEPS = 3, 3
_ACCOUNT = {
    "useful": 0.46,
    "below_peak": 0.16,
    "memory_bound": 0.22,
    "optimizer": 0.06,
    "moving": 0.06,
    "kernel_gaps": 0.04,
}
_ADVICE = "Fuse the norms and the activations, as torch.compile does."


class SimulatedCapture(CaptureWatch):
    def fill(self, profile: pb.Profile) -> None:
        if self._last_step.steps >= _FIRST_STEP + _STEPS:
            loss = pb.CapturedLoss(
                name="memory_bound", label="Memory-bound kernels", cost=0.11, advice=_ADVICE
            )
            capture = pb.Capture(
                first_step=_FIRST_STEP,
                steps=_STEPS,
                ranks=4,
                folder="a simulated folder",
                cost_seconds=1.5,
                slowdown_ratio=0.0,
                verdict=[loss],
                account=_ACCOUNT,
            )
            profile.capture.CopyFrom(capture)
