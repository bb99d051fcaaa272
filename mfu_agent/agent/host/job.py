"""Names the run and the attempt, and finds the job's own aggregator, from the environment."""

from __future__ import annotations

import getpass
import hashlib
import os
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from mfu_agent.address import is_loopback, split_address
from mfu_agent.wire.vocabulary import MAX_NAME_LENGTH

_NAMESPACE_FILE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
# Unless the user names a job, Slurm names it after its command. These commands say nothing of it.
_GENERIC_JOB_NAME = re.compile(
    r"|bash|sh|zsh|interactive|wrap|sbatch|env|python[\d.]*|uv"
    r"|torchrun|accelerate|deepspeed|mfu-agent"
)


@dataclass(frozen=True)
class Job:
    run: str
    attempt: str
    hostname: str
    job_id: str
    namespace: str
    user: str
    one_node: bool
    master_host: str  # Where rank 0 is. Empty if the launcher does not say.
    ports: tuple[int, ...]  # For the embedded aggregator, in the order to try them.
    master: str = ""  # As this node spells it. A node that knows of no master names itself.
    local_ranks: int = 0  # On this node, or 0 if the launcher does not say.


def find_job(
    environ: Mapping[str, str],
    world_size: int,
    script: str,
    run: str | None,
    trainer_pid: int,
    init_method: str = "",
    earlier_runs: int = 0,
) -> Job:
    """`init_method` overrides the variables. Each of a process's runs gets its own attempt."""

    def get(*names: str) -> str:
        return next((environ[n].strip() for n in names if environ.get(n, "").strip()), "")

    master, master_port = _tcp_endpoint(init_method) or (get("MASTER_ADDR"), get("MASTER_PORT"))
    store_file = init_method if init_method.startswith("file:") else ""
    local_size = get("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")
    one_node = world_size == 1 or local_size == str(world_size)
    if not local_size:
        one_node |= is_loopback(master) or get("SLURM_STEP_NUM_NODES", "SLURM_NNODES") == "1"
    launch_id = get("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid") if not master_port else ""
    # "localhost" identifies no job: any one-node job, or a larger job's first node, may use it.
    master_name = socket.gethostname() if one_node or is_loopback(master) else master
    if not master_name.replace(".", "").isdigit():
        master_name = master_name.split(".")[0]
    if world_size == 1 and not master_port:
        launch_id = str(trainer_pid)
    rendezvous = (master_port, get("SLURM_JOB_ID"), launch_id + store_file)
    namespace = get("POD_NAMESPACE") or _pod_namespace()
    kubernetes_job = _kubernetes_job(environ, master_name if is_loopback(master) else master)
    run = run or _default_run_name(environ, script, kubernetes_job, namespace)
    # All nodes must compute the same attempt. They may spell the master's name differently, so the
    # run's name is preferred. TORCHELASTIC_RESTART_COUNT is left out because it can differ too.
    step = "" if master_port else get("SLURM_STEP_ID")
    job_key = run if run and not one_node else master_name
    attempt = _digest(job_key, *rendezvous, step, get("SLURM_RESTART_COUNT"), str(world_size))
    if earlier_runs:
        attempt = _digest(attempt, str(earlier_runs))
    # The ports are below the ephemeral range, and hashed so that adjacent master ports don't clash.
    seed = attempt if store_file or earlier_runs else master_port or attempt
    ports = tuple(10_000 + int(_digest(seed, n), 16) % 10_000 for n in "012")
    # Ranks that met in a file, with no launcher to name a host, are most likely on one node.
    master_host = master or _first_host(get("SLURM_STEP_NODELIST"))
    is_local = one_node or bool(store_file and not master_host)
    return Job(
        run=clean(run or f"{_stem(script)}-{_digest(master_name, *rendezvous)[:6]}"),
        attempt=attempt,
        hostname=clean(get("SLURMD_NODENAME", "NODE_NAME") or socket.gethostname()),
        job_id=clean(get("SLURM_JOB_ID") or kubernetes_job),
        namespace=clean(namespace),
        user=clean(find_user(environ)),
        one_node=is_local,
        master_host="127.0.0.1" if is_local else master_host,
        ports=ports if world_size > 1 else (0,),
        master=clean(master_name or master_host or socket.gethostname()),
        local_ranks=world_size if is_local else int(local_size) if local_size.isdecimal() else 0,
    )


def clean(text: str, length: int = MAX_NAME_LENGTH) -> str:
    """Cuts `text` to a length and makes it valid UTF-8, which protobuf requires."""
    return text[:length].encode(errors="replace").decode()


def _tcp_endpoint(init_method: str) -> tuple[str, str] | None:
    if not init_method.startswith("tcp://"):
        return None
    try:
        host, port = split_address(init_method.removeprefix("tcp://").rstrip("/"))
    except ValueError:
        return None
    return host, str(port)


def _default_run_name(environ: Mapping[str, str], script: str, job: str, namespace: str) -> str:
    if environ.get("SLURM_JOB_ID"):
        # A requeued job keeps its id. The name alone would merge the jobs of a sweep.
        name = environ.get("SLURM_JOB_NAME", "")
        if name == script or _GENERIC_JOB_NAME.fullmatch(name):
            name = _stem(script)
        return f"{name}-{environ['SLURM_JOB_ID']}"
    if job:
        return f"{namespace}/{job}" if namespace else job
    run_id = environ.get("TORCHELASTIC_RUN_ID", "")
    return "" if run_id.lower() == "none" or _UUID.fullmatch(run_id) else run_id


def _kubernetes_job(environ: Mapping[str, str], master_pod: str) -> str:
    if "KUBERNETES_SERVICE_HOST" not in environ:
        return ""
    if environ.get("JOB_NAME"):
        return environ["JOB_NAME"]
    # Operators name the first pod JOB-master-0, JOB-worker-0, JOB-node-0-0 or JOB-0.
    match = re.fullmatch(r"(.+?)(-(master|worker|node|launcher))?(-0)+", master_pod.split(".")[0])
    return match[1] if match else ""


def _first_host(node_list: str) -> str:
    """The first name of a Slurm list such as `gpu[03-05,09],other`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]


def _stem(script: str) -> str:
    return "python" if script in ("", "-", "-c", "-m") else os.path.splitext(script)[0]


def _digest(*parts: str) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _pod_namespace() -> str:
    try:
        return _NAMESPACE_FILE.read_text().strip()
    except OSError:
        return ""


def find_user(environ: Mapping[str, str]) -> str:
    named = (environ.get(name, "").strip() for name in ("SLURM_JOB_USER", "USER", "LOGNAME"))
    try:
        return next(filter(None, named), "") or getpass.getuser()
    except (KeyError, OSError):
        return ""
