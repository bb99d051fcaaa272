"""A stand-in for torch.cuda that keeps every tensor on the CPU."""

import contextlib
import functools
import sys
import time
import types

import torch

BLACKWELL = (10, 0)  # the one generation on which Transformer Engine accepts every recipe
FACTORIES = ("arange", "full", "rand", "randn", "tensor", "ones")
FACTORIES += ("empty", "empty_like", "zeros", "zeros_like")


class Stream:
    cuda_stream = 0

    def __init__(self, *args, **kwargs):
        pass

    def synchronize(self, *args):
        pass

    wait_event = wait_stream = synchronize

    def record_event(self, *args):
        return Event()


class Event(Stream):
    def record(self, stream=None):
        self.at = time.perf_counter()

    def query(self):
        return True

    def elapsed_time(self, end):
        return (end.at - self.at) * 1000

    wait = Stream.synchronize


def _caller():
    return sys._getframe(2).f_code


def _returning(value):
    return lambda *args, **kwargs: value


def _on_cpu(device):
    names_a_gpu = type(device) is int or (
        isinstance(device, str | torch.device) and str(device).startswith("cuda")
    )
    return "cpu" if names_a_gpu else device


def _redirected(function):
    @functools.wraps(function)
    def call(*args, pin_memory=False, **kwargs):
        if "device" in kwargs:
            kwargs["device"] = _on_cpu(kwargs["device"])
        return function(*args, **kwargs)

    return call


def _is_available():
    """True for the libraries' own start-up checks. torch itself must go on seeing no GPU."""
    return _caller().co_filename.endswith(("training/initialize.py", "pytorch/module/base.py"))


def _current_device():
    """Most callers pass it on as a device, but these want an index."""
    return 0 if _caller().co_name in ("canonicalize_device", "_get_cached_emb") else "cpu"


def _patch_tensors():
    for name in FACTORIES:
        setattr(torch, name, _redirected(getattr(torch, name)))
    move, type_name, is_cuda = _redirected(torch.Tensor.to), torch.Tensor.type, torch.Tensor.is_cuda

    def to(tensor, *args, **kwargs):
        return move(tensor, *map(_on_cpu, args), **kwargs)

    def type_(tensor, *args, **kwargs):
        result = type_name(tensor, *args, **kwargs)
        if isinstance(result, str) and "/megatron/core/" in _caller().co_filename:
            return result.replace("torch.", "torch.cuda.")  # gradient clipping asserts this
        return result

    def claims_cuda(tensor):
        return "/transformer_engine/pytorch/" in _caller().co_filename or is_cuda.__get__(tensor)

    torch.Tensor.to, torch.Tensor.type, torch.Tensor.is_cuda = to, type_, property(claims_cuda)
    torch.Tensor.cuda = torch.Tensor.pin_memory = lambda tensor, *args, **kwargs: tensor


def _patch_collectives():
    exchange = torch.distributed.all_to_all_single

    def all_to_all_single(output, input, output_split_sizes=None, input_split_sizes=None, **kwargs):
        # Megatron turns sizes into lists only as it copies them from a GPU.
        sizes = [s if s is None else s.tolist() for s in (output_split_sizes, input_split_sizes)]
        return exchange(output, input, *sizes, **kwargs)

    torch.distributed.all_to_all_single = all_to_all_single


def get_rng_state(*args, **kwargs):
    return torch.get_rng_state()


def set_rng_state(state, *args, **kwargs):
    torch.set_rng_state(state)


def install():
    properties = types.SimpleNamespace(
        name="stand-in", major=10, minor=0, total_memory=80 << 30, multi_processor_count=148
    )
    constants = {
        "_lazy_init empty_cache reset_peak_memory_stats set_device synchronize": None,
        "device_memory_used max_memory_allocated max_memory_reserved": 0,
        "memory_allocated memory_reserved": 0,
        "current_stream default_stream": Stream(),
        "device_count": 1,
        "get_device_capability": BLACKWELL,
        "get_device_properties": properties,
        "is_current_stream_capturing": False,
        "stream": contextlib.nullcontext(),
    }
    for names, value in constants.items():
        for name in names.split():
            setattr(torch.cuda, name, _returning(value))
    vars(torch.cuda).update(
        Event=Event,
        Stream=Stream,
        current_device=_current_device,
        get_rng_state=get_rng_state,
        is_available=_is_available,
        manual_seed=torch.default_generator.manual_seed,
        set_rng_state=set_rng_state,
    )
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = _returning(None)
    torch._C._accelerator_emptyHostCache = _returning(None)
    torch.version.cuda = "13.0"
    _patch_tensors()
    _patch_collectives()
