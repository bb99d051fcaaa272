"""Stands in for what torchtitan imports or asks of a GPU machine, before its trainer starts."""

import importlib
import sys

if "torchtitan.train" in sys.orig_argv and "torch.distributed.run" not in sys.orig_argv:
    from unittest.mock import MagicMock

    from tests.megatron.harness.absent import pretend_installed

    pretend_installed("torchtitan.models.moe.kernels", "datasets", "torch.utils.tensorboard")
    importlib.import_module("torchtitan")
    device = MagicMock()
    device.get_device_name.return_value = "CPU"
    device.get_device_properties.return_value.total_memory = 2**30
    device.memory_stats.return_value = {}
    for name, module in list(sys.modules.items()):
        if name.startswith("torchtitan.") and "device_type" in vars(module):
            vars(module).update(device_type="cpu", device_module=device)
    # That early import has taken `sys.argv` as it is before Python, or `run`, sets it.
    arguments = sys.orig_argv[sys.orig_argv.index("torchtitan.train") + 1 :]
    sys.modules["torchtitan.config.manager"].ConfigManager.parse_args.__defaults__ = (arguments,)
