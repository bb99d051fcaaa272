"""What each hardware event means: whether the GPU is at fault, and how to say it."""

from __future__ import annotations

from collections.abc import Iterable

from mfu_agent.aggregator.state.symptoms import HardwareEvent

# NVIDIA's Kubernetes device plugin blames the application for these.
_APPLICATION_XIDS = (13, 31, 43, 45, 68, 109)
_CLEAN_UP_XID = 45  # It follows any kill, and so explains none.
_NOTICE_XIDS = (63, 92)  # A row was marked for remapping; many corrected errors. Work goes on.
_RECOVERY_ACTIONS = {1: "a reset", 2: "a reboot", 3: "a drain", 4: "a drain and a reset"}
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


def is_gpu_fault(event: HardwareEvent) -> bool:
    if event.kind == "xid":
        return event.value not in _APPLICATION_XIDS
    return event.kind in ("ecc", "row_remap", "recovery_action")


def is_fatal(event: HardwareEvent) -> bool:
    return is_gpu_fault(event) and not (event.kind == "xid" and event.value in _NOTICE_XIDS)


def is_application_error(event: HardwareEvent) -> bool:
    return event.kind == "xid" and not is_gpu_fault(event) and event.value != _CLEAN_UP_XID


def recent(events: Iterable[HardwareEvent], when: float) -> list[HardwareEvent]:
    """The events that could explain a death at that time."""
    return [event for event in events if when - event.time < _EXPLAINS_SECONDS]


def describe_events(events: Iterable[HardwareEvent]) -> str:
    return ", ".join(
        _WORDING[event.kind].format(
            value=event.value,
            subject=event.subject,
            s="s" * (event.value != 1),
            action=_RECOVERY_ACTIONS.get(event.value, f"recovery action {event.value}"),
        )
        for event in events
    )
