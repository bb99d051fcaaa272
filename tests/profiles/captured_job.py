"""`captured_job.py HOW [STEPS]` trains a small model, and does one risky thing meanwhile."""

import contextlib
import itertools
import os
import select
import sys
import threading

import torch
from torch.profiler import profile, record_function, schedule

HOW, STEPS = sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else None


def is_told():
    told = torch.tensor(float(bool(select.select([0], [], [], 0)[0])))
    if torch.distributed.is_initialized():
        torch.distributed.all_reduce(told)
    return told > 0


class Rows(torch.utils.data.Dataset):
    def __getitem__(self, _):
        return torch.autograd._profiler_enabled()


def train():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.GELU(), torch.nn.Linear(512, 8))
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer, opened = torch.optim.Adam(model.parameters()), contextlib.ExitStack()
    own = (
        profile(schedule=schedule(wait=5, warmup=10, active=2, repeat=1)) if HOW == "own" else None
    )
    with own or contextlib.nullcontext():
        for step in itertools.islice(itertools.count(1), STEPS):
            loss = model(torch.ones(256, 512)).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            is_recording = torch.autograd._profiler_enabled()
            if own:
                own.step()
            if HOW == "range" and is_recording:  # The last of one capture ends in the next.
                opened.close()
                opened.enter_context(record_function("epoch"))
            if step == 11 and HOW == "exit":
                sys.exit(3)
            if step == 11 and HOW == "fork":
                loader = torch.utils.data.DataLoader(Rows(), sampler=[0], num_workers=1)
                print("worker is profiled:", next(iter(loader)).item())
            if step == 11 and HOW == "later":
                with profile() as own:
                    torch.ones(2, 2).mm(torch.ones(2, 2))
                break
            if STEPS is None and is_told():
                break
    if own:
        print("own profile has products:", any("mm" in event.name for event in own.events()))
    print("loss", loss.item())


if HOW == "thread":
    thread = threading.Thread(target=train)
    thread.start()
    thread.join()
else:
    train()
