"""The fields of a record that readers rely on. Others may be added without a new version."""

from __future__ import annotations

from typing import Annotated

from msgspec import Meta, Struct

Number = Annotated[float, Meta(gt=-1e100, lt=1e100)]
Time = Annotated[float, Meta(gt=-1e10, lt=1e11)]  # Seconds since 1970, which a date can hold.
Numbers = dict[str, Number]


class Rates(Struct, kw_only=True):
    mfu: Number | None = None
    mfu_datasheet: Number | None = None
    mfu_bf16: Number | None = None
    mfu_at_least: Number | None = None
    tokens_per_second: Number | None = None
    step_seconds: Number | None = None


FIGURES = Rates.__struct_fields__


class Steady(Rates, kw_only=True):
    steps: Number
    spread: Number | None = None


class StandingFinding(Struct, kw_only=True):
    kind: str
    severity: str
    title: str
    message: str


class RecordedFinding(StandingFinding, kw_only=True):
    hostname: str
    advice: str | None = None
    blame: str | None = None


class PastFinding(RecordedFinding, kw_only=True):
    opened_at: Time
    closed_at: Time | None = None


class RecordedCause(Struct):
    name: str
    label: str
    cost: Number
    advice: str


class Share(Struct):
    part: str
    label: str
    ratio: Number


class RecordedLoss(Share):
    phase: str


class Unexplained(Struct):
    cost: Number
    advice: str


class RecordedProfile(Struct, kw_only=True):
    first_step: int
    steps: int
    ranks: int
    hostname: str
    folder: str
    cost_seconds: Number
    slowdown: Number | None
    verdict: list[RecordedCause]
    rest_losses: list[RecordedLoss]
    account: list[Share] | None = None


class RecordedFrame(Struct):
    file: str
    function: str
    line: int


class RecordedStack(Struct):
    title: str
    stage: int
    blamed: bool
    place: str
    collective: str
    problem: str
    frames: list[RecordedFrame]


class Writer(Struct):
    host: str
    pid: int
    uid: int
    shared: bool


class Recomputed(Struct):
    linear: Number
    scores: Number


class RecordedAttempt(Struct, kw_only=True):
    id: str
    writer: str
    key: str
    process: str
    state: str
    owner: str
    attempts: int | None = None
    began_at: Time
    seen_at: Time
    world_size: int
    totals: Numbers
    gpu_seconds: Numbers | None = None
    phase_seconds: Numbers
    steady: Steady | None = None
    findings: list[PastFinding]


class Head(Rates, kw_only=True):
    """The first line of a file."""

    format_version: int
    run: str
    state: str
    started_at: Time
    updated_at: Time
    ended_at: Time | None = None
    attempts: int
    world_size: int
    simulated: bool
    steps: int
    tokens: Number | None = None
    unit: str | None = None
    goodput: Number | None = None
    steady: Steady | None = None
    gpu_seconds: Numbers | None = None
    gpu_seconds_by_owner: dict[str, Numbers] | None = None
    info: dict[str, str]
    labels: dict[str, str]
    command: str | None = None
    experiment: str | None = None
    revision: str | None = None
    written_from: Writer | None = None
    standing: list[StandingFinding] | None = None


class Whole(Head, kw_only=True):
    hfu: Number | None = None
    quantized_weight_ratio: Number | None = None
    flops_source: str | None = None
    ranks: dict[str, int] | None = None
    real_tokens: Number | None = None
    reason: str | None = None
    verdict: list[RecordedCause] | None = None
    unexplained: Unexplained | None = None
    profile: RecordedProfile | None = None
    step_parts: dict[str, Annotated[float, Meta(ge=0, lt=1e100)]] | None = None
    step_parts_reason: str | None = None
    findings: list[RecordedFinding]
    closed_findings: list[RecordedFinding] = []
    stacks: list[RecordedStack] | None = None
    losses: list[RecordedLoss]
    rest_losses: list[RecordedLoss] | None = None
    tensor_ratio: Number | None = None
    tensor_reason: str | None = None
    precision: Numbers
    history: dict[str, list[Number | None]]
    attempt_log: list[RecordedAttempt]
    supersedes: list[str] | None = None
    recomputed: Recomputed | None = None
