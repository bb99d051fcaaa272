"""Imports the libraries once and forks each job's ranks, which saves many seconds a rank.

A job is a line of JSON on stdin; the answer is a line with each rank's exit status.
"""

import gc
import json
import os
import signal
import sys

from tests.megatron.harness import launch


def _become_rank(job, rank):
    log = os.open(f"{job['folder']}/rank{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.chdir(job["folder"])
    os.environ.update(job["env"], RANK=str(rank), LOCAL_RANK=str(rank))
    launch.run(job["argv"])
    sys.exit(0)


def _wait(pids):
    statuses = {}
    while len(statuses) < len(pids):
        pid, status = os.wait()
        statuses[pid] = os.waitstatus_to_exitcode(status)
        if statuses[pid]:
            for peer in set(pids) - set(statuses):
                os.kill(peer, signal.SIGTERM)
    return [statuses[pid] for pid in pids]


def main():
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    launch.prepare()
    gc.freeze()
    for line in sys.stdin:
        job, pids = json.loads(line), []
        for rank in range(job["ranks"]):
            pids.append(os.fork())
            if not pids[-1]:
                _become_rank(job, rank)
        print(json.dumps(_wait(pids)), file=answers)


if __name__ == "__main__":
    main()
