"""These tests need an NVIDIA GPU that nothing else is using."""

import pytest


@pytest.fixture(scope="session")
def gpu_count():
    """Skips without a GPU. torch is not imported for that, since it is slow to."""
    from mfu_agent.agent.gpu.backend import GpuError
    from mfu_agent.agent.gpu.nvml import list_gpus

    try:
        list_gpus()
    except GpuError as error:
        pytest.skip(str(error))
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip(f"PyTorch {torch.__version__} sees no GPU")
    return torch.cuda.device_count()
