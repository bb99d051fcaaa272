"""Limits that the training process, the agent and the aggregator all keep to."""

MAX_PHASES = 32
AGENTS_PHASES = ("suspended", "debugger")  # The agent times these, in the last places.
MAX_LABELS = 8
WARM_UP_STEPS = 20  # A slow step among this many first ones is warm-up.
MAX_RECENT_STEPS = 256  # In one report.
# A step's record holds the seconds of each cause in each place, in this order.
WAIT_CAUSES = ("input", "gc", "compile", "host")
WAIT_PLACES = ("step", "gap", "phase")
STEP_PARTS = ("forward", "backward", "gradient_sync", "optimizer", "outside")
TIMED_PARTS_FORMAT = "=2Q5d"  # The fields of `TimedParts`.
MAX_IDLE_WINDOWS = 8  # In one step's record.
PROFILE_PHASE = "profile"  # What recording steps with torch.profiler has cost.
NO_GPU_MARK = "mfu_agent: no GPU in use"  # A range in the trace of a job that runs on CPUs.
EXPLANATION_FILE = "explanation.json"  # Beside the traces of a capture.
MAX_NOTES = 8  # Of what a count of FLOPs assumes.
MAX_FRAMES = 32  # In one stack.
MAX_GROUPS, MAX_GROUP_MEMBERS, MAX_PENDING_OPERATIONS = 32, 64, 24  # Of one rank's dump.
OWN_PIPE_STEM = "/dev/shm/mfu-agent-nccl-"  # Every machine and container that runs NCCL has it.
MAX_FRAME_TEXT_LENGTH = 120
MAX_MESSAGE_LENGTH = 250  # Of an exception's first line.
MAX_HARDWARE_EVENTS = 16
