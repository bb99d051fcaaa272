"""What each hardware event means: how grave it is, what to do, and how to say it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal, NamedTuple

from mfu_agent.aggregator.model.symptoms import HardwareEvent


class Fault(NamedTuple):
    """A class of a GPU's events that call for the same response."""

    severity: str  # Of its `gpu_fault` finding. With none, it opens no finding.
    advice: str
    blame: Literal["code", "node", "unknown"] | None  # For a death, unless it can cause none.
    death_reason: str  # With none, it is too doubtful to replace the death's own reason.
    xids: tuple[int, ...] = ()


_DRAIN = "Drain the node, and restart from the last checkpoint on other nodes."
_RESTART = "If the run has failed, restart it from the last checkpoint. The node needs no drain"
_LOOK_UP = (
    "Read `dmesg | grep -i xid` on the node, and look that line up in NVIDIA's Xid catalogue."
)

# The Xids are by the immediate action that NVIDIA's catalogue gives for each:
# https://docs.nvidia.com/deploy/xid-errors/analyzing-xid-catalog.html. The gravest class is first.
# fmt: off
_FAULTS = {
    "reboot": Fault(
        "critical", f"{_DRAIN} Reboot the node.", "node", "gpu_fault", (79, 151)),
    "reset": Fault(
        "critical", f"{_DRAIN} Reset the GPU, and run `dcgmi diag`.", "node", "gpu_fault",
        (46, 48, 62, 64, 95, 109, 110, 119, 120, 136, 140, 143, 155, 156, 158)),
    "imex": Fault(
        "critical", "Have the node's IMEX domain recovered, and restart from the last checkpoint.",
        "node", "gpu_fault"),
    "contained": Fault(
        "warning", f"The GPU has contained a memory error. {_RESTART}.", "node", "gpu_fault",
        (94,)),
    # The catalogue suspects neither the application nor the node.
    "restart": Fault(
        "warning", f"{_RESTART} unless this recurs.", "unknown", "gpu_fault",
        (8, 39, 40, 41, 60, 70, 71, 72, 75, 76, 77, 82, 83, 84, 85, 86, 88, 89,
         *range(96, 106), *range(126, 136), 139)),
    # Where one of these needs a reset, a recent driver also gives a recovery action.
    "by_subcode": Fault(
        "warning", "This NVLink error may be harmless or need a reset, by a subcode that only the "
        f"kernel's log has. {_LOOK_UP}", "unknown", "", (74, *range(144, 151))),
    "unlisted": Fault("warning", f"This Xid may be harmless. {_LOOK_UP}", "unknown", ""),
    # NVIDIA's Kubernetes device plugin blames the application for 43 and 68 too.
    "application": Fault("", "", "code", "cuda_error", (11, 13, 25, 31, 32, 43, 68, 69, 80)),
    # The catalogue asks for no action now, but both show that the GPU's memory is wearing.
    "wear": Fault(
        "warning", "Training can go on. Reset the GPU and run `dcgmi diag` when the run has ended.",
        None, "", (63, 92)),
    # 45 follows any kill. 154 only announces a recovery action, which is an event of its own.
    "ignore": Fault(
        "", "", None, "",
        (14, 37, 38, 44, 45, 66, 67, 93, 106, 107, 108, 121, 137, 141, 152, 153, 154, 157,
         160, 161)),
}
# fmt: on
_BY_XID = {xid: fault for fault in _FAULTS.values() for xid in fault.xids}
# NVML's nvmlDeviceGpuRecoveryAction_t: what the driver asks for, and its class of fault.
_RECOVERY_ACTIONS = {
    1: ("a reset", "reset"),
    2: ("a reboot", "reboot"),
    3: ("a drain of peer-to-peer traffic", "reset"),
    4: ("a drain and a reset", "reset"),
    5: ("a recovery of the IMEX domain", "imex"),
    6: ("a reset of the PCIe bus", "reset"),
    7: ("a reboot of the system", "reboot"),
}
# A fault explains a death for as long as a collective takes to time out on it, and a little more.
_EXPLAINS_SECONDS = 900.0
_WORDING = {
    "xid": "Xid {value}",
    "ecc": "{value} uncorrected ECC error{s}",
    "row_remap": "a failed row remapping",
    "recovery_action": "the driver asks for {action}",
    "nvlink_errors": "{value} NVLink error{s}",
    "pcie_narrowed": "the PCIe link has narrowed from x{subject} to x{value}",
    "pcie_narrow": "the PCIe link has run at x{value} of x{subject} from the start",
    "ib_flap": "InfiniBand port {subject} went down {value} time{s}",
}
LINK_KINDS = ("pcie_narrowed", "ib_flap", "nvlink_errors", "pcie_narrow")


def classify(event: HardwareEvent) -> Fault:
    if event.kind == "xid":
        return _BY_XID.get(event.value, _FAULTS["unlisted"])
    if event.kind == "recovery_action":
        return _FAULTS[_read_recovery_action(event.value)[1]]
    return _FAULTS["reset" if event.kind in ("ecc", "row_remap") else "ignore"]


def is_gpu_fault(event: HardwareEvent) -> bool:
    return bool(classify(event).severity)


def gravest(events: Iterable[HardwareEvent]) -> HardwareEvent:
    order = list(_FAULTS.values())
    return min(events, key=lambda event: order.index(classify(event)))


def suspects(events: Iterable[HardwareEvent], when: float) -> list[HardwareEvent]:
    """The events that could explain a death at that time."""
    return [e for e in events if when - e.time < _EXPLAINS_SECONDS and classify(e).blame]


def describe_events(events: Iterable[HardwareEvent]) -> str:
    return ", ".join(
        _WORDING[event.kind].format(
            value=event.value,
            subject=event.subject,
            s="s" if event.value != 1 else "",
            action=_read_recovery_action(event.value)[0],
        )
        for event in events
    )


def _read_recovery_action(number: int) -> tuple[str, str]:
    return _RECOVERY_ACTIONS.get(number, (f"recovery action {number}", "reset"))
