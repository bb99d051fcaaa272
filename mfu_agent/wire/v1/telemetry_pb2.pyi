from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class WaitPlace(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    WAIT_PLACE_UNSPECIFIED: _ClassVar[WaitPlace]
    WAIT_PLACE_STEP: _ClassVar[WaitPlace]
    WAIT_PLACE_GAP: _ClassVar[WaitPlace]
    WAIT_PLACE_PHASE: _ClassVar[WaitPlace]
    WAIT_PLACE_PHASE_IN_STEP: _ClassVar[WaitPlace]

class FrameOrigin(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    FRAME_ORIGIN_UNSPECIFIED: _ClassVar[FrameOrigin]
    FRAME_ORIGIN_USER: _ClassVar[FrameOrigin]
    FRAME_ORIGIN_LIBRARY: _ClassVar[FrameOrigin]
    FRAME_ORIGIN_RUNTIME: _ClassVar[FrameOrigin]

class EndingKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ENDING_KIND_UNSPECIFIED: _ClassVar[EndingKind]
    ENDING_KIND_EXITED: _ClassVar[EndingKind]
    ENDING_KIND_EXCEPTION: _ClassVar[EndingKind]
    ENDING_KIND_SIGNALLED: _ClassVar[EndingKind]
    ENDING_KIND_KILLED: _ClassVar[EndingKind]
WAIT_PLACE_UNSPECIFIED: WaitPlace
WAIT_PLACE_STEP: WaitPlace
WAIT_PLACE_GAP: WaitPlace
WAIT_PLACE_PHASE: WaitPlace
WAIT_PLACE_PHASE_IN_STEP: WaitPlace
FRAME_ORIGIN_UNSPECIFIED: FrameOrigin
FRAME_ORIGIN_USER: FrameOrigin
FRAME_ORIGIN_LIBRARY: FrameOrigin
FRAME_ORIGIN_RUNTIME: FrameOrigin
ENDING_KIND_UNSPECIFIED: EndingKind
ENDING_KIND_EXITED: EndingKind
ENDING_KIND_EXCEPTION: EndingKind
ENDING_KIND_SIGNALLED: EndingKind
ENDING_KIND_KILLED: EndingKind

class ReportRequest(_message.Message):
    __slots__ = ("sequence", "identity", "acknowledged", "profile", "totals", "gpu", "activity", "ending", "recent_steps", "warm_up", "pause", "hardware_events", "collectives", "memory_growth")
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    ACKNOWLEDGED_FIELD_NUMBER: _ClassVar[int]
    PROFILE_FIELD_NUMBER: _ClassVar[int]
    TOTALS_FIELD_NUMBER: _ClassVar[int]
    GPU_FIELD_NUMBER: _ClassVar[int]
    ACTIVITY_FIELD_NUMBER: _ClassVar[int]
    ENDING_FIELD_NUMBER: _ClassVar[int]
    RECENT_STEPS_FIELD_NUMBER: _ClassVar[int]
    WARM_UP_FIELD_NUMBER: _ClassVar[int]
    PAUSE_FIELD_NUMBER: _ClassVar[int]
    HARDWARE_EVENTS_FIELD_NUMBER: _ClassVar[int]
    COLLECTIVES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_GROWTH_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    identity: Identity
    acknowledged: Totals
    profile: Profile
    totals: Totals
    gpu: GpuReading
    activity: Activity
    ending: Ending
    recent_steps: RecentSteps
    warm_up: Totals
    pause: Pause
    hardware_events: _containers.RepeatedCompositeFieldContainer[HardwareEvent]
    collectives: Collectives
    memory_growth: _containers.RepeatedCompositeFieldContainer[MemoryGrowth]
    def __init__(self, sequence: _Optional[int] = ..., identity: _Optional[_Union[Identity, _Mapping]] = ..., acknowledged: _Optional[_Union[Totals, _Mapping]] = ..., profile: _Optional[_Union[Profile, _Mapping]] = ..., totals: _Optional[_Union[Totals, _Mapping]] = ..., gpu: _Optional[_Union[GpuReading, _Mapping]] = ..., activity: _Optional[_Union[Activity, _Mapping]] = ..., ending: _Optional[_Union[Ending, _Mapping]] = ..., recent_steps: _Optional[_Union[RecentSteps, _Mapping]] = ..., warm_up: _Optional[_Union[Totals, _Mapping]] = ..., pause: _Optional[_Union[Pause, _Mapping]] = ..., hardware_events: _Optional[_Iterable[_Union[HardwareEvent, _Mapping]]] = ..., collectives: _Optional[_Union[Collectives, _Mapping]] = ..., memory_growth: _Optional[_Iterable[_Union[MemoryGrowth, _Mapping]]] = ...) -> None: ...

class RecentSteps(_message.Message):
    __slots__ = ("step_seconds", "gap_seconds", "phases", "wall_seconds", "waits", "flops", "cpu", "slowed_steps", "parts")
    STEP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    GAP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PHASES_FIELD_NUMBER: _ClassVar[int]
    WALL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    WAITS_FIELD_NUMBER: _ClassVar[int]
    FLOPS_FIELD_NUMBER: _ClassVar[int]
    CPU_FIELD_NUMBER: _ClassVar[int]
    SLOWED_STEPS_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    step_seconds: _containers.RepeatedScalarFieldContainer[float]
    gap_seconds: _containers.RepeatedScalarFieldContainer[float]
    phases: _containers.RepeatedCompositeFieldContainer[RecentPhase]
    wall_seconds: float
    waits: _containers.RepeatedCompositeFieldContainer[RecentWait]
    flops: _containers.RepeatedScalarFieldContainer[float]
    cpu: CpuDelay
    slowed_steps: _containers.RepeatedScalarFieldContainer[int]
    parts: StepParts
    def __init__(self, step_seconds: _Optional[_Iterable[float]] = ..., gap_seconds: _Optional[_Iterable[float]] = ..., phases: _Optional[_Iterable[_Union[RecentPhase, _Mapping]]] = ..., wall_seconds: _Optional[float] = ..., waits: _Optional[_Iterable[_Union[RecentWait, _Mapping]]] = ..., flops: _Optional[_Iterable[float]] = ..., cpu: _Optional[_Union[CpuDelay, _Mapping]] = ..., slowed_steps: _Optional[_Iterable[int]] = ..., parts: _Optional[_Union[StepParts, _Mapping]] = ...) -> None: ...

class StepParts(_message.Message):
    __slots__ = ("steps", "seconds", "forward_seconds", "backward_seconds", "gradient_sync_seconds", "optimizer_seconds", "gradient_syncs")
    class GradientSyncsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    STEPS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    FORWARD_SECONDS_FIELD_NUMBER: _ClassVar[int]
    BACKWARD_SECONDS_FIELD_NUMBER: _ClassVar[int]
    GRADIENT_SYNC_SECONDS_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZER_SECONDS_FIELD_NUMBER: _ClassVar[int]
    GRADIENT_SYNCS_FIELD_NUMBER: _ClassVar[int]
    steps: int
    seconds: float
    forward_seconds: float
    backward_seconds: float
    gradient_sync_seconds: float
    optimizer_seconds: float
    gradient_syncs: _containers.ScalarMap[int, float]
    def __init__(self, steps: _Optional[int] = ..., seconds: _Optional[float] = ..., forward_seconds: _Optional[float] = ..., backward_seconds: _Optional[float] = ..., gradient_sync_seconds: _Optional[float] = ..., optimizer_seconds: _Optional[float] = ..., gradient_syncs: _Optional[_Mapping[int, float]] = ...) -> None: ...

class RecentPhase(_message.Message):
    __slots__ = ("name", "gap_seconds", "total_seconds")
    NAME_FIELD_NUMBER: _ClassVar[int]
    GAP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    name: str
    gap_seconds: _containers.RepeatedScalarFieldContainer[float]
    total_seconds: float
    def __init__(self, name: _Optional[str] = ..., gap_seconds: _Optional[_Iterable[float]] = ..., total_seconds: _Optional[float] = ...) -> None: ...

class RecentWait(_message.Message):
    __slots__ = ("name", "place", "seconds", "mean_seconds")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PLACE_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    MEAN_SECONDS_FIELD_NUMBER: _ClassVar[int]
    name: str
    place: WaitPlace
    seconds: _containers.RepeatedScalarFieldContainer[float]
    mean_seconds: float
    def __init__(self, name: _Optional[str] = ..., place: _Optional[_Union[WaitPlace, str]] = ..., seconds: _Optional[_Iterable[float]] = ..., mean_seconds: _Optional[float] = ...) -> None: ...

class CpuDelay(_message.Message):
    __slots__ = ("delay_ratio", "running_ratio", "allowed_cpus", "quota_cpus")
    DELAY_RATIO_FIELD_NUMBER: _ClassVar[int]
    RUNNING_RATIO_FIELD_NUMBER: _ClassVar[int]
    ALLOWED_CPUS_FIELD_NUMBER: _ClassVar[int]
    QUOTA_CPUS_FIELD_NUMBER: _ClassVar[int]
    delay_ratio: float
    running_ratio: float
    allowed_cpus: int
    quota_cpus: float
    def __init__(self, delay_ratio: _Optional[float] = ..., running_ratio: _Optional[float] = ..., allowed_cpus: _Optional[int] = ..., quota_cpus: _Optional[float] = ...) -> None: ...

class WaitNotes(_message.Message):
    __slots__ = ("uses_gpu", "loader_workers", "input_phase", "recompile_reason", "uses_megatron", "waits_at_epoch_start", "has_persistent_workers", "host_line", "host_line_problem", "parts_problem", "debug_switches")
    USES_GPU_FIELD_NUMBER: _ClassVar[int]
    LOADER_WORKERS_FIELD_NUMBER: _ClassVar[int]
    INPUT_PHASE_FIELD_NUMBER: _ClassVar[int]
    RECOMPILE_REASON_FIELD_NUMBER: _ClassVar[int]
    USES_MEGATRON_FIELD_NUMBER: _ClassVar[int]
    WAITS_AT_EPOCH_START_FIELD_NUMBER: _ClassVar[int]
    HAS_PERSISTENT_WORKERS_FIELD_NUMBER: _ClassVar[int]
    HOST_LINE_FIELD_NUMBER: _ClassVar[int]
    HOST_LINE_PROBLEM_FIELD_NUMBER: _ClassVar[int]
    PARTS_PROBLEM_FIELD_NUMBER: _ClassVar[int]
    DEBUG_SWITCHES_FIELD_NUMBER: _ClassVar[int]
    uses_gpu: bool
    loader_workers: int
    input_phase: str
    recompile_reason: str
    uses_megatron: bool
    waits_at_epoch_start: bool
    has_persistent_workers: bool
    host_line: str
    host_line_problem: str
    parts_problem: str
    debug_switches: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, uses_gpu: bool = ..., loader_workers: _Optional[int] = ..., input_phase: _Optional[str] = ..., recompile_reason: _Optional[str] = ..., uses_megatron: bool = ..., waits_at_epoch_start: bool = ..., has_persistent_workers: bool = ..., host_line: _Optional[str] = ..., host_line_problem: _Optional[str] = ..., parts_problem: _Optional[str] = ..., debug_switches: _Optional[_Iterable[str]] = ...) -> None: ...

class Capture(_message.Message):
    __slots__ = ("first_step", "steps", "ranks", "folder", "cost_seconds", "slowdown_ratio", "verdict", "account")
    class AccountEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    FIRST_STEP_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    FOLDER_FIELD_NUMBER: _ClassVar[int]
    COST_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SLOWDOWN_RATIO_FIELD_NUMBER: _ClassVar[int]
    VERDICT_FIELD_NUMBER: _ClassVar[int]
    ACCOUNT_FIELD_NUMBER: _ClassVar[int]
    first_step: int
    steps: int
    ranks: int
    folder: str
    cost_seconds: float
    slowdown_ratio: float
    verdict: _containers.RepeatedCompositeFieldContainer[CapturedLoss]
    account: _containers.ScalarMap[str, float]
    def __init__(self, first_step: _Optional[int] = ..., steps: _Optional[int] = ..., ranks: _Optional[int] = ..., folder: _Optional[str] = ..., cost_seconds: _Optional[float] = ..., slowdown_ratio: _Optional[float] = ..., verdict: _Optional[_Iterable[_Union[CapturedLoss, _Mapping]]] = ..., account: _Optional[_Mapping[str, float]] = ...) -> None: ...

class CapturedLoss(_message.Message):
    __slots__ = ("name", "label", "cost", "advice")
    NAME_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    COST_FIELD_NUMBER: _ClassVar[int]
    ADVICE_FIELD_NUMBER: _ClassVar[int]
    name: str
    label: str
    cost: float
    advice: str
    def __init__(self, name: _Optional[str] = ..., label: _Optional[str] = ..., cost: _Optional[float] = ..., advice: _Optional[str] = ...) -> None: ...

class PipelineStage(_message.Message):
    __slots__ = ("microbatches", "virtual_stages", "layers", "layer_flops", "other_flops", "counts_own_part")
    MICROBATCHES_FIELD_NUMBER: _ClassVar[int]
    VIRTUAL_STAGES_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    LAYER_FLOPS_FIELD_NUMBER: _ClassVar[int]
    OTHER_FLOPS_FIELD_NUMBER: _ClassVar[int]
    COUNTS_OWN_PART_FIELD_NUMBER: _ClassVar[int]
    microbatches: int
    virtual_stages: int
    layers: int
    layer_flops: float
    other_flops: float
    counts_own_part: bool
    def __init__(self, microbatches: _Optional[int] = ..., virtual_stages: _Optional[int] = ..., layers: _Optional[int] = ..., layer_flops: _Optional[float] = ..., other_flops: _Optional[float] = ..., counts_own_part: bool = ...) -> None: ...

class ReportResponse(_message.Message):
    __slots__ = ("sequence", "interval_seconds", "figures", "summary", "summary_is_final")
    class FiguresEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    INTERVAL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    FIGURES_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_IS_FINAL_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    interval_seconds: float
    figures: _containers.ScalarMap[str, float]
    summary: str
    summary_is_final: bool
    def __init__(self, sequence: _Optional[int] = ..., interval_seconds: _Optional[float] = ..., figures: _Optional[_Mapping[str, float]] = ..., summary: _Optional[str] = ..., summary_is_final: bool = ...) -> None: ...

class Identity(_message.Message):
    __slots__ = ("run", "attempt", "incarnation", "rank", "world_size", "hostname", "job_id", "namespace", "user", "simulated", "process_age_seconds", "agent_version", "master", "command", "experiment", "resumes_experiment", "is_init")
    RUN_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    HOSTNAME_FIELD_NUMBER: _ClassVar[int]
    JOB_ID_FIELD_NUMBER: _ClassVar[int]
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    SIMULATED_FIELD_NUMBER: _ClassVar[int]
    PROCESS_AGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    AGENT_VERSION_FIELD_NUMBER: _ClassVar[int]
    MASTER_FIELD_NUMBER: _ClassVar[int]
    COMMAND_FIELD_NUMBER: _ClassVar[int]
    EXPERIMENT_FIELD_NUMBER: _ClassVar[int]
    RESUMES_EXPERIMENT_FIELD_NUMBER: _ClassVar[int]
    IS_INIT_FIELD_NUMBER: _ClassVar[int]
    run: str
    attempt: str
    incarnation: str
    rank: int
    world_size: int
    hostname: str
    job_id: str
    namespace: str
    user: str
    simulated: bool
    process_age_seconds: float
    agent_version: str
    master: str
    command: str
    experiment: str
    resumes_experiment: bool
    is_init: bool
    def __init__(self, run: _Optional[str] = ..., attempt: _Optional[str] = ..., incarnation: _Optional[str] = ..., rank: _Optional[int] = ..., world_size: _Optional[int] = ..., hostname: _Optional[str] = ..., job_id: _Optional[str] = ..., namespace: _Optional[str] = ..., user: _Optional[str] = ..., simulated: bool = ..., process_age_seconds: _Optional[float] = ..., agent_version: _Optional[str] = ..., master: _Optional[str] = ..., command: _Optional[str] = ..., experiment: _Optional[str] = ..., resumes_experiment: bool = ..., is_init: bool = ...) -> None: ...

class Profile(_message.Message):
    __slots__ = ("model", "attention", "layout", "model_parallel_size", "pipeline_stage", "replica", "global_scope", "stage_weighted", "precision_source", "requested_precision", "recipe", "quantized_weight_ratio", "gpu_uuid", "gpu_name", "boost_hertz", "tensor_cap_hertz", "unavailable_reason", "owner", "labels", "gpu_provisional", "tokens_unknown", "peak_given", "waits", "pipeline", "counts_samples", "flops_source", "notes", "sees_padding", "activity_problem", "board_uuid", "hides_set_clock", "uncounted", "recomputed_linear_ratio", "recomputed_score_ratio", "capture")
    class LayoutEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    MODEL_FIELD_NUMBER: _ClassVar[int]
    ATTENTION_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    MODEL_PARALLEL_SIZE_FIELD_NUMBER: _ClassVar[int]
    PIPELINE_STAGE_FIELD_NUMBER: _ClassVar[int]
    REPLICA_FIELD_NUMBER: _ClassVar[int]
    GLOBAL_SCOPE_FIELD_NUMBER: _ClassVar[int]
    STAGE_WEIGHTED_FIELD_NUMBER: _ClassVar[int]
    PRECISION_SOURCE_FIELD_NUMBER: _ClassVar[int]
    REQUESTED_PRECISION_FIELD_NUMBER: _ClassVar[int]
    RECIPE_FIELD_NUMBER: _ClassVar[int]
    QUANTIZED_WEIGHT_RATIO_FIELD_NUMBER: _ClassVar[int]
    GPU_UUID_FIELD_NUMBER: _ClassVar[int]
    GPU_NAME_FIELD_NUMBER: _ClassVar[int]
    BOOST_HERTZ_FIELD_NUMBER: _ClassVar[int]
    TENSOR_CAP_HERTZ_FIELD_NUMBER: _ClassVar[int]
    UNAVAILABLE_REASON_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    GPU_PROVISIONAL_FIELD_NUMBER: _ClassVar[int]
    TOKENS_UNKNOWN_FIELD_NUMBER: _ClassVar[int]
    PEAK_GIVEN_FIELD_NUMBER: _ClassVar[int]
    WAITS_FIELD_NUMBER: _ClassVar[int]
    PIPELINE_FIELD_NUMBER: _ClassVar[int]
    COUNTS_SAMPLES_FIELD_NUMBER: _ClassVar[int]
    FLOPS_SOURCE_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    SEES_PADDING_FIELD_NUMBER: _ClassVar[int]
    ACTIVITY_PROBLEM_FIELD_NUMBER: _ClassVar[int]
    BOARD_UUID_FIELD_NUMBER: _ClassVar[int]
    HIDES_SET_CLOCK_FIELD_NUMBER: _ClassVar[int]
    UNCOUNTED_FIELD_NUMBER: _ClassVar[int]
    RECOMPUTED_LINEAR_RATIO_FIELD_NUMBER: _ClassVar[int]
    RECOMPUTED_SCORE_RATIO_FIELD_NUMBER: _ClassVar[int]
    CAPTURE_FIELD_NUMBER: _ClassVar[int]
    model: str
    attention: str
    layout: _containers.ScalarMap[str, int]
    model_parallel_size: int
    pipeline_stage: int
    replica: int
    global_scope: bool
    stage_weighted: bool
    precision_source: str
    requested_precision: str
    recipe: str
    quantized_weight_ratio: float
    gpu_uuid: str
    gpu_name: str
    boost_hertz: float
    tensor_cap_hertz: float
    unavailable_reason: str
    owner: str
    labels: _containers.ScalarMap[str, str]
    gpu_provisional: bool
    tokens_unknown: bool
    peak_given: bool
    waits: WaitNotes
    pipeline: PipelineStage
    counts_samples: bool
    flops_source: str
    notes: _containers.RepeatedScalarFieldContainer[str]
    sees_padding: bool
    activity_problem: str
    board_uuid: str
    hides_set_clock: bool
    uncounted: str
    recomputed_linear_ratio: float
    recomputed_score_ratio: float
    capture: Capture
    def __init__(self, model: _Optional[str] = ..., attention: _Optional[str] = ..., layout: _Optional[_Mapping[str, int]] = ..., model_parallel_size: _Optional[int] = ..., pipeline_stage: _Optional[int] = ..., replica: _Optional[int] = ..., global_scope: bool = ..., stage_weighted: bool = ..., precision_source: _Optional[str] = ..., requested_precision: _Optional[str] = ..., recipe: _Optional[str] = ..., quantized_weight_ratio: _Optional[float] = ..., gpu_uuid: _Optional[str] = ..., gpu_name: _Optional[str] = ..., boost_hertz: _Optional[float] = ..., tensor_cap_hertz: _Optional[float] = ..., unavailable_reason: _Optional[str] = ..., owner: _Optional[str] = ..., labels: _Optional[_Mapping[str, str]] = ..., gpu_provisional: bool = ..., tokens_unknown: bool = ..., peak_given: bool = ..., waits: _Optional[_Union[WaitNotes, _Mapping]] = ..., pipeline: _Optional[_Union[PipelineStage, _Mapping]] = ..., counts_samples: bool = ..., flops_source: _Optional[str] = ..., notes: _Optional[_Iterable[str]] = ..., sees_padding: bool = ..., activity_problem: _Optional[str] = ..., board_uuid: _Optional[str] = ..., hides_set_clock: bool = ..., uncounted: _Optional[str] = ..., recomputed_linear_ratio: _Optional[float] = ..., recomputed_score_ratio: _Optional[float] = ..., capture: _Optional[_Union[Capture, _Mapping]] = ...) -> None: ...

class Totals(_message.Message):
    __slots__ = ("steps", "dropped_steps", "tokens", "model_flops", "step_seconds", "timed_tokens", "wall_seconds", "used_clock_flops", "available_clock_flops", "used_datasheet_flops", "available_datasheet_flops", "used_bf16_flops", "available_bf16_flops", "recomputed_flops", "ceiling_flops", "slow_clock_flops", "fp32_flops", "tf32_flops", "fp16_flops", "bf16_flops", "fp8_flops", "fp4_flops", "energy_joules", "step_counts", "throttle_seconds", "phase_seconds", "padding_tokens", "activity_seconds", "activity_peak_flops", "tensor_active_flops", "sm_idle_flops", "used_at_least_flops", "available_at_least_flops", "skipped_updates")
    class PhaseSecondsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    STEPS_FIELD_NUMBER: _ClassVar[int]
    DROPPED_STEPS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    MODEL_FLOPS_FIELD_NUMBER: _ClassVar[int]
    STEP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TIMED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    WALL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    USED_CLOCK_FLOPS_FIELD_NUMBER: _ClassVar[int]
    AVAILABLE_CLOCK_FLOPS_FIELD_NUMBER: _ClassVar[int]
    USED_DATASHEET_FLOPS_FIELD_NUMBER: _ClassVar[int]
    AVAILABLE_DATASHEET_FLOPS_FIELD_NUMBER: _ClassVar[int]
    USED_BF16_FLOPS_FIELD_NUMBER: _ClassVar[int]
    AVAILABLE_BF16_FLOPS_FIELD_NUMBER: _ClassVar[int]
    RECOMPUTED_FLOPS_FIELD_NUMBER: _ClassVar[int]
    CEILING_FLOPS_FIELD_NUMBER: _ClassVar[int]
    SLOW_CLOCK_FLOPS_FIELD_NUMBER: _ClassVar[int]
    FP32_FLOPS_FIELD_NUMBER: _ClassVar[int]
    TF32_FLOPS_FIELD_NUMBER: _ClassVar[int]
    FP16_FLOPS_FIELD_NUMBER: _ClassVar[int]
    BF16_FLOPS_FIELD_NUMBER: _ClassVar[int]
    FP8_FLOPS_FIELD_NUMBER: _ClassVar[int]
    FP4_FLOPS_FIELD_NUMBER: _ClassVar[int]
    ENERGY_JOULES_FIELD_NUMBER: _ClassVar[int]
    STEP_COUNTS_FIELD_NUMBER: _ClassVar[int]
    THROTTLE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PHASE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PADDING_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ACTIVITY_SECONDS_FIELD_NUMBER: _ClassVar[int]
    ACTIVITY_PEAK_FLOPS_FIELD_NUMBER: _ClassVar[int]
    TENSOR_ACTIVE_FLOPS_FIELD_NUMBER: _ClassVar[int]
    SM_IDLE_FLOPS_FIELD_NUMBER: _ClassVar[int]
    USED_AT_LEAST_FLOPS_FIELD_NUMBER: _ClassVar[int]
    AVAILABLE_AT_LEAST_FLOPS_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_UPDATES_FIELD_NUMBER: _ClassVar[int]
    steps: int
    dropped_steps: int
    tokens: float
    model_flops: float
    step_seconds: float
    timed_tokens: float
    wall_seconds: float
    used_clock_flops: float
    available_clock_flops: float
    used_datasheet_flops: float
    available_datasheet_flops: float
    used_bf16_flops: float
    available_bf16_flops: float
    recomputed_flops: float
    ceiling_flops: float
    slow_clock_flops: float
    fp32_flops: float
    tf32_flops: float
    fp16_flops: float
    bf16_flops: float
    fp8_flops: float
    fp4_flops: float
    energy_joules: float
    step_counts: _containers.RepeatedScalarFieldContainer[int]
    throttle_seconds: _containers.RepeatedScalarFieldContainer[float]
    phase_seconds: _containers.ScalarMap[str, float]
    padding_tokens: float
    activity_seconds: float
    activity_peak_flops: float
    tensor_active_flops: float
    sm_idle_flops: float
    used_at_least_flops: float
    available_at_least_flops: float
    skipped_updates: int
    def __init__(self, steps: _Optional[int] = ..., dropped_steps: _Optional[int] = ..., tokens: _Optional[float] = ..., model_flops: _Optional[float] = ..., step_seconds: _Optional[float] = ..., timed_tokens: _Optional[float] = ..., wall_seconds: _Optional[float] = ..., used_clock_flops: _Optional[float] = ..., available_clock_flops: _Optional[float] = ..., used_datasheet_flops: _Optional[float] = ..., available_datasheet_flops: _Optional[float] = ..., used_bf16_flops: _Optional[float] = ..., available_bf16_flops: _Optional[float] = ..., recomputed_flops: _Optional[float] = ..., ceiling_flops: _Optional[float] = ..., slow_clock_flops: _Optional[float] = ..., fp32_flops: _Optional[float] = ..., tf32_flops: _Optional[float] = ..., fp16_flops: _Optional[float] = ..., bf16_flops: _Optional[float] = ..., fp8_flops: _Optional[float] = ..., fp4_flops: _Optional[float] = ..., energy_joules: _Optional[float] = ..., step_counts: _Optional[_Iterable[int]] = ..., throttle_seconds: _Optional[_Iterable[float]] = ..., phase_seconds: _Optional[_Mapping[str, float]] = ..., padding_tokens: _Optional[float] = ..., activity_seconds: _Optional[float] = ..., activity_peak_flops: _Optional[float] = ..., tensor_active_flops: _Optional[float] = ..., sm_idle_flops: _Optional[float] = ..., used_at_least_flops: _Optional[float] = ..., available_at_least_flops: _Optional[float] = ..., skipped_updates: _Optional[int] = ...) -> None: ...

class GpuReading(_message.Message):
    __slots__ = ("sm_clock_hertz", "step_clock_hertz", "step_reasons", "power_watts", "power_limit_watts", "default_power_limit_watts", "temperature_celsius", "lost", "signals")
    class SignalsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    SM_CLOCK_HERTZ_FIELD_NUMBER: _ClassVar[int]
    STEP_CLOCK_HERTZ_FIELD_NUMBER: _ClassVar[int]
    STEP_REASONS_FIELD_NUMBER: _ClassVar[int]
    POWER_WATTS_FIELD_NUMBER: _ClassVar[int]
    POWER_LIMIT_WATTS_FIELD_NUMBER: _ClassVar[int]
    DEFAULT_POWER_LIMIT_WATTS_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_CELSIUS_FIELD_NUMBER: _ClassVar[int]
    LOST_FIELD_NUMBER: _ClassVar[int]
    SIGNALS_FIELD_NUMBER: _ClassVar[int]
    sm_clock_hertz: float
    step_clock_hertz: float
    step_reasons: int
    power_watts: float
    power_limit_watts: float
    default_power_limit_watts: float
    temperature_celsius: float
    lost: bool
    signals: _containers.ScalarMap[str, float]
    def __init__(self, sm_clock_hertz: _Optional[float] = ..., step_clock_hertz: _Optional[float] = ..., step_reasons: _Optional[int] = ..., power_watts: _Optional[float] = ..., power_limit_watts: _Optional[float] = ..., default_power_limit_watts: _Optional[float] = ..., temperature_celsius: _Optional[float] = ..., lost: bool = ..., signals: _Optional[_Mapping[str, float]] = ...) -> None: ...

class Activity(_message.Message):
    __slots__ = ("step_age_seconds", "quiet_seconds", "longest_quiet_seconds", "phase", "names_phases", "stopped", "signal_age_seconds", "timer_seconds_per_work", "timer_samples", "milestone_step", "milestone_tokens", "internal_errors")
    STEP_AGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    QUIET_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LONGEST_QUIET_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    NAMES_PHASES_FIELD_NUMBER: _ClassVar[int]
    STOPPED_FIELD_NUMBER: _ClassVar[int]
    SIGNAL_AGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TIMER_SECONDS_PER_WORK_FIELD_NUMBER: _ClassVar[int]
    TIMER_SAMPLES_FIELD_NUMBER: _ClassVar[int]
    MILESTONE_STEP_FIELD_NUMBER: _ClassVar[int]
    MILESTONE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    INTERNAL_ERRORS_FIELD_NUMBER: _ClassVar[int]
    step_age_seconds: float
    quiet_seconds: float
    longest_quiet_seconds: float
    phase: str
    names_phases: bool
    stopped: bool
    signal_age_seconds: float
    timer_seconds_per_work: float
    timer_samples: int
    milestone_step: int
    milestone_tokens: float
    internal_errors: int
    def __init__(self, step_age_seconds: _Optional[float] = ..., quiet_seconds: _Optional[float] = ..., longest_quiet_seconds: _Optional[float] = ..., phase: _Optional[str] = ..., names_phases: bool = ..., stopped: bool = ..., signal_age_seconds: _Optional[float] = ..., timer_seconds_per_work: _Optional[float] = ..., timer_samples: _Optional[int] = ..., milestone_step: _Optional[int] = ..., milestone_tokens: _Optional[float] = ..., internal_errors: _Optional[int] = ...) -> None: ...

class Ending(_message.Message):
    __slots__ = ("kind", "detail", "age_seconds", "withdrawn", "cause", "message", "stack", "host_memory_bytes", "host_memory_limit_bytes", "gpu_memory_bytes", "gpu_memory_limit_bytes")
    KIND_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    AGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    WITHDRAWN_FIELD_NUMBER: _ClassVar[int]
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    STACK_FIELD_NUMBER: _ClassVar[int]
    HOST_MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    HOST_MEMORY_LIMIT_BYTES_FIELD_NUMBER: _ClassVar[int]
    GPU_MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    GPU_MEMORY_LIMIT_BYTES_FIELD_NUMBER: _ClassVar[int]
    kind: EndingKind
    detail: str
    age_seconds: float
    withdrawn: bool
    cause: str
    message: str
    stack: Stack
    host_memory_bytes: float
    host_memory_limit_bytes: float
    gpu_memory_bytes: float
    gpu_memory_limit_bytes: float
    def __init__(self, kind: _Optional[_Union[EndingKind, str]] = ..., detail: _Optional[str] = ..., age_seconds: _Optional[float] = ..., withdrawn: bool = ..., cause: _Optional[str] = ..., message: _Optional[str] = ..., stack: _Optional[_Union[Stack, _Mapping]] = ..., host_memory_bytes: _Optional[float] = ..., host_memory_limit_bytes: _Optional[float] = ..., gpu_memory_bytes: _Optional[float] = ..., gpu_memory_limit_bytes: _Optional[float] = ...) -> None: ...

class Pause(_message.Message):
    __slots__ = ("stack", "worker_stack", "unmoved_seconds", "idle_seconds", "work", "state", "gpu_state", "blocked_workers", "timeout_seconds")
    STACK_FIELD_NUMBER: _ClassVar[int]
    WORKER_STACK_FIELD_NUMBER: _ClassVar[int]
    UNMOVED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    IDLE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    WORK_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    GPU_STATE_FIELD_NUMBER: _ClassVar[int]
    BLOCKED_WORKERS_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    stack: Stack
    worker_stack: Stack
    unmoved_seconds: float
    idle_seconds: float
    work: str
    state: str
    gpu_state: str
    blocked_workers: int
    timeout_seconds: float
    def __init__(self, stack: _Optional[_Union[Stack, _Mapping]] = ..., worker_stack: _Optional[_Union[Stack, _Mapping]] = ..., unmoved_seconds: _Optional[float] = ..., idle_seconds: _Optional[float] = ..., work: _Optional[str] = ..., state: _Optional[str] = ..., gpu_state: _Optional[str] = ..., blocked_workers: _Optional[int] = ..., timeout_seconds: _Optional[float] = ...) -> None: ...

class Collectives(_message.Message):
    __slots__ = ("groups", "pending")
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    PENDING_FIELD_NUMBER: _ClassVar[int]
    groups: _containers.RepeatedCompositeFieldContainer[ProcessGroup]
    pending: _containers.RepeatedCompositeFieldContainer[PendingOperation]
    def __init__(self, groups: _Optional[_Iterable[_Union[ProcessGroup, _Mapping]]] = ..., pending: _Optional[_Iterable[_Union[PendingOperation, _Mapping]]] = ...) -> None: ...

class ProcessGroup(_message.Message):
    __slots__ = ("key", "title", "size", "members", "finished", "counted", "has_transfers")
    KEY_FIELD_NUMBER: _ClassVar[int]
    TITLE_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    COUNTED_FIELD_NUMBER: _ClassVar[int]
    HAS_TRANSFERS_FIELD_NUMBER: _ClassVar[int]
    key: str
    title: str
    size: int
    members: _containers.RepeatedScalarFieldContainer[int]
    finished: int
    counted: int
    has_transfers: bool
    def __init__(self, key: _Optional[str] = ..., title: _Optional[str] = ..., size: _Optional[int] = ..., members: _Optional[_Iterable[int]] = ..., finished: _Optional[int] = ..., counted: _Optional[int] = ..., has_transfers: bool = ...) -> None: ...

class PendingOperation(_message.Message):
    __slots__ = ("group", "name", "number", "elements", "peer", "has_started")
    GROUP_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    ELEMENTS_FIELD_NUMBER: _ClassVar[int]
    PEER_FIELD_NUMBER: _ClassVar[int]
    HAS_STARTED_FIELD_NUMBER: _ClassVar[int]
    group: str
    name: str
    number: int
    elements: int
    peer: int
    has_started: bool
    def __init__(self, group: _Optional[str] = ..., name: _Optional[str] = ..., number: _Optional[int] = ..., elements: _Optional[int] = ..., peer: _Optional[int] = ..., has_started: bool = ...) -> None: ...

class MemoryGrowth(_message.Message):
    __slots__ = ("pool", "used_bytes", "limit_bytes", "grown_bytes", "seconds")
    POOL_FIELD_NUMBER: _ClassVar[int]
    USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    LIMIT_BYTES_FIELD_NUMBER: _ClassVar[int]
    GROWN_BYTES_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    pool: str
    used_bytes: float
    limit_bytes: float
    grown_bytes: float
    seconds: float
    def __init__(self, pool: _Optional[str] = ..., used_bytes: _Optional[float] = ..., limit_bytes: _Optional[float] = ..., grown_bytes: _Optional[float] = ..., seconds: _Optional[float] = ...) -> None: ...

class Stack(_message.Message):
    __slots__ = ("frames", "collective", "problem")
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    COLLECTIVE_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    frames: _containers.RepeatedCompositeFieldContainer[Frame]
    collective: str
    problem: str
    def __init__(self, frames: _Optional[_Iterable[_Union[Frame, _Mapping]]] = ..., collective: _Optional[str] = ..., problem: _Optional[str] = ...) -> None: ...

class Frame(_message.Message):
    __slots__ = ("file", "function", "line", "origin")
    FILE_FIELD_NUMBER: _ClassVar[int]
    FUNCTION_FIELD_NUMBER: _ClassVar[int]
    LINE_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    file: str
    function: str
    line: int
    origin: FrameOrigin
    def __init__(self, file: _Optional[str] = ..., function: _Optional[str] = ..., line: _Optional[int] = ..., origin: _Optional[_Union[FrameOrigin, str]] = ...) -> None: ...

class HardwareEvent(_message.Message):
    __slots__ = ("kind", "value", "subject", "age_seconds")
    KIND_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    SUBJECT_FIELD_NUMBER: _ClassVar[int]
    AGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    kind: str
    value: int
    subject: str
    age_seconds: float
    def __init__(self, kind: _Optional[str] = ..., value: _Optional[int] = ..., subject: _Optional[str] = ..., age_seconds: _Optional[float] = ...) -> None: ...
