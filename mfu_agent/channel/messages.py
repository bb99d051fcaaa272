"""The messages between a trainer and its agent. All times are on the host's monotonic clock.

A field holds another message, or values that `marshal` takes: numbers, text, lists and dicts.
"""

# ruff: noqa: RUF012  (A message is never changed, so its defaults can be shared.)

from typing import Any, Literal, NamedTuple


class StepTotals(NamedTuple):
    """Sums over all steps so far. Tokens and FLOPs are the run's, were every rank like this one."""

    steps: int = 0
    tokens: float = 0.0
    seconds: float = 0.0
    counted_seconds: float = 0.0  # The length of the steps whose FLOPs are known.
    linear_flops: float = 0.0
    score_flops: float = 0.0  # Attention scores, which may run in another precision.
    ended_at: float = 0.0
    # Packed doubles: each phase's seconds, in the order of `TrainerStatus.phase_seconds`.
    phase_totals: bytes = b""
    padding_tokens: float = 0.0  # The part of `tokens` that was seen to be padding.
    wait_totals: bytes = b""  # Packed doubles, for each of WAIT_CAUSES in each of WAIT_PLACES.
    is_slowed: bool = False  # Observing the model's products took time in the newest step.
    # Under global scope: how far the FLOPs would differ, were every replica like this one.
    replica_excess_flops: float = 0.0
    skipped_updates: int = 0  # The steps whose update was thrown away.
    # These two are no sums. The first is a packed TimedParts, of this step or of earlier ones.
    timed_parts: bytes = b""
    # Packed doubles: the starts and ends of times in which the GPU waited for the host's own code.
    idle_windows: bytes = b""


StepFields = tuple[Any, ...]  # A StepTotals, or the plain tuple that is made in less time.


class TimedParts(NamedTuple):
    """The seconds of some steps in a row. What the parts leave of `seconds` is `outside`."""

    last_step: int = 0
    steps: int = 0
    seconds: float = 0.0
    forward: float = 0.0
    backward: float = 0.0
    gradient_sync: float = 0.0
    optimizer: float = 0.0


class Placement(NamedTuple):
    rank: int = 0
    world_size: int = 1
    local_rank: int | None = None
    # Where the ranks met, as "tcp://HOST:PORT" or "file://PATH", if MASTER_PORT does not say.
    rendezvous: str = ""


class CudaDevice(NamedTuple):
    """The rank's GPU as torch sees it. It is empty until the user initialises CUDA."""

    ordinal: int | None = None
    uuid: str = ""
    name: str = ""
    sm_count: int = 0
    devices_in_use: int = 0
    architecture: str = ""  # torch's gcnArchName, which tells AMD's unnamed GPUs apart.


class Layout(NamedTuple):
    """How the model is split among ranks, and this rank's place."""

    model_parallel_size: int = 1  # The ranks in one data-parallel replica.
    sizes: dict[str, int] = {}  # By "tp", "pp", "cp", "ep" and "dp", where known.
    stage: int = 0  # The pipeline stage.
    replica: int | None = None  # The data-parallel rank.
    own_stages: int = 1  # The pipeline's size, if each of its ranks counts only its own stage.


class Precision(NamedTuple):
    """The shares of the linear and the score FLOPs that run in each precision."""

    source: Literal["argument", "observed", "assumed", "unknown"] = "assumed"
    linear_shares: dict[str, float] = {}  # Empty when unknown, or when 16-bit is assumed.
    score_shares: dict[str, float] = {}
    stage_weighted: bool = False  # The shares add up to this stage's FLOPs over the mean stage's.
    reason: str = ""  # Why the precision is unknown.
    pending: bool = False  # It is unknown for this step only, which is not worth a warning.
    requested: str = ""
    recipe: str = ""
    quantized_weight_ratio: float | None = None


class PipelineStage(NamedTuple):
    """As the protocol's message of this name."""

    microbatches: int = 0
    virtual_stages: int = 0
    layers: int = 0
    layer_flops: float = 0.0
    other_flops: float = 0.0
    counts_own_part: bool = False


class WaitNotes(NamedTuple):
    """As the protocol's message of this name, and the thread whose CPU delay the agent reads."""

    thread_id: int = 0
    uses_gpu: bool = False
    loader_workers: int | None = None
    input_phase: str = ""
    recompile_reason: str = ""
    uses_megatron: bool = False
    waits_at_epoch_start: bool = False
    has_persistent_workers: bool = False
    parts_problem: str = ""
    debug_switches: list[str] = []


class Workload(NamedTuple):
    """What the trainer's latest inspection found."""

    model: str = ""
    token_scope: str = "replica"
    # Turns a reported count into the whole run's: 1 under global scope, the number of replicas
    # under replica scope, and 0 while the scope is unknown, so that nothing is counted.
    token_scale: float = 1.0
    layout: Layout = Layout()
    pipeline: PipelineStage = PipelineStage()
    precision: Precision = Precision()
    recomputed_linear_ratio: float = 0.0  # Extra hardware FLOPs for each model FLOP.
    recomputed_score_ratio: float = 0.0
    reason: str = ""  # Why steps have no FLOPs, unless they bring their own.
    note: str = ""  # A decision that rank 0's agent logs once, such as the token scope.
    is_count_pending: bool = False  # A step without FLOPs will soon have them.
    unit: str = "tokens"  # Or "samples".
    flops_source: str = ""  # "formula", "observed", "given", or the framework that counts them.
    uncounted: str = ""  # What the FLOPs leave out. They are a lower bound unless it is empty.
    notes: list[str] = []  # What the count assumes.
    sees_padding: bool = False


class TrainerThread(NamedTuple):
    """The thread that reports steps, whose stack the agent reads in a pause."""

    ident: int = 0
    native_id: int = 0


class FlightRecorder(NamedTuple):
    """How the agent gets a dump of NCCL's flight recorder, and how soon it must."""

    timeout_seconds: float = 0.0  # Of the default group's collectives. 0 if unknown.
    pipe: str = ""
    dumps: list[str] = []  # torch writes to one of these paths.


class Trial(NamedTuple):
    number: int = 0  # The models that this process trained earlier under the run's name.
    is_resumed: bool = False  # The process has gone back to it from a later one.


class RankSetup(NamedTuple):
    """Who the trainer is, where it reports, and what it trains."""

    incarnation: str = ""
    placement: Placement = Placement()
    script: str = ""
    command: list[str] = []  # It may hold credentials.
    secret: str = ""  # What the job's ranks have agreed on, for its own aggregator.
    trial: Trial = Trial()
    earlier_runs: int = 0  # In this process. All ranks of a sweep count alike.
    earlier_agent_pid: int = 0  # That of the last of those runs, which may not have reported yet.
    began_at: float = 0.0  # When the last of those ended.
    run: str | None = None
    address: str | None = None
    owner: str = ""
    labels: dict[str, str] = {}
    peak_tflops: float | None = None
    attention: str = "mask"
    logged_problems: list[str] = []  # The trainer has logged these, so the agent need not.
    cuda: CudaDevice = CudaDevice()
    thread: TrainerThread = TrainerThread()
    recorder: FlightRecorder = FlightRecorder()
    workload: Workload = Workload()
    waits: WaitNotes = WaitNotes()


class FatalException(NamedTuple):
    """What a fatal exception says."""

    cause: str = ""  # As in the protocol's Ending, or "worker_killed" for a loader's worker.
    message: str = ""
    frames: list[list[Any]] = []  # Each one's path, function and line, from the innermost on.


class Ending(NamedTuple):
    # A process that is "withdrawn" turned out not to be this rank, and has reported no step.
    kind: Literal["exited", "exception", "signalled", "withdrawn"]
    detail: str
    time: float
    failure: FatalException | None = None
    awaits_status: bool = False  # The process is exiting, and can't tell with what status.


class CaptureRequest(NamedTuple):
    """`mfu-agent profile` asks for torch.profiler to record the steps from this one on."""

    first_step: int = 0


class CaptureState(NamedTuple):
    """What has come of a request, once it is over."""

    request: int = 0  # The step that was asked for.
    first_step: int = 0
    steps: int = 0
    path: str = ""  # Of the trace, alone in a private folder. Empty if there is a problem.
    problem: str = ""
    cost_seconds: float = 0.0


class CaptureResult(NamedTuple):
    """What the agent has made of a trace, for `mfu-agent profile`."""

    request: int = 0
    folder: str = ""
    problem: str = ""
    is_explained: bool = False  # The folder holds the explanation of the node's traces.
    aftermath: str = ""  # What the capture cost, once later steps have been timed.


class TrainerStatus(NamedTuple):
    """What the trainer does between steps."""

    phase: str = ""
    phase_since: float = 0.0  # When a phase last began or ended.
    phase_seconds: dict[str, float] = {}
    names_phases: bool = False
    dropped_steps: int = 0
    internal_errors: int = 0
    timer_seconds_per_work: list[float] = []  # The straggler timer's newest samples.
    timer_samples: int = 0
    finished_at: float | None = None  # The training loop has returned, and the process lives on.
    ending: Ending | None = None
    capture: CaptureState = CaptureState()
    spare_gpu_bytes: int = 0  # What torch's allocator holds beyond the most that it has needed.


class Overclaim(NamedTuple):
    """The steps' `dt` added up to more time than passed."""

    claimed_seconds: float
    passed_seconds: float


class StepCorrection(NamedTuple):
    """What the agent has taken out of the trainer's totals, and the phases that it went to."""

    seconds: float = 0.0
    counted_seconds: float = 0.0
    phase_seconds: dict[str, float] = {}
    wait_seconds: list[float] = []


class SavedLedger(NamedTuple):
    totals: bytes
    last_step: StepTotals
    first_step_began_at: float | None
    credit_seconds: float
    longest_quiet_seconds: float
    overclaim: Overclaim | None
    warm_up: bytes
    correction: StepCorrection


class AgentState(NamedTuple):
    """What an agent saves, so that its replacement can go on where it stopped."""

    sequence: int = 0
    acknowledged_totals: bytes = b""
    logged_keys: list[str] = []
    ledger: SavedLedger | None = None


class AgentPresence(NamedTuple):
    """The newest agent's process. It need not be the trainer's child."""

    pid: int = 0
    has_withdrawn: bool = False  # It has left, because the trainer's children are the ranks.
    run: str = ""  # The name that it reports under.


class RunFigures(NamedTuple):
    """The aggregator's newest answer, for `mfu_agent.latest`."""

    figures: dict[str, float] = {}
    expires_at: float = 0.0
