"""Installs the stand-ins, then acts as `python SCRIPT ARGS...` or `python -m MODULE ARGS...`.

Under torchrun: `torchrun ... -m tests.megatron.harness.launch -m mfu_agent run SCRIPT ARGS...`
"""

import importlib.util
import os
import runpy
import sys
import typing
import warnings


def _backport_python_3_12():
    import typing_extensions

    warn = warnings.warn
    typing.override = typing_extensions.override
    warnings.warn = lambda *args, skip_file_prefixes=(), **kwargs: warn(*args, **kwargs)


def prepare():
    """Imports the libraries, but not `megatron.training`: that is for the script to do."""
    os.environ.update(TORCHDYNAMO_DISABLE="1", CUDA_DEVICE_MAX_CONNECTIONS="1")
    warnings.simplefilter("ignore")
    # These two must see the machine as it is, with no Triton and no CUDA.
    import torch._dynamo
    import torch.distributed.checkpoint  # noqa: F401

    from tests.megatron.harness import absent, cuda, engine

    if sys.version_info < (3, 12):
        _backport_python_3_12()
    absent.pretend_installed("triton")
    cuda.install()
    engine.install()
    if importlib.util.find_spec("megatron") is None:
        return
    if importlib.util.find_spec("megatron.bridge") is None:
        sys.modules["transformers"] = None  # optional to Megatron, and slow to import
    from megatron.core.datasets import utils
    from megatron.core.tensor_parallel import random

    random._get_cuda_rng_state, random._set_cuda_rng_state = cuda.get_rng_state, cuda.set_rng_state
    utils.compile_helpers = lambda: None  # it runs `make`, and the wheel has no Makefile


def run(argv):
    if argv[0] == "-m":
        sys.argv = argv[1:]
        runpy.run_module(argv[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = argv
        runpy.run_path(argv[0], run_name="__main__")


if __name__ == "__main__":
    prepare()
    run(sys.argv[1:])
