import pytest

from tests.megatron.harness.fixtures import jobs  # noqa: F401
from tests.megatron.training import Cluster


@pytest.fixture
def cluster(jobs, nvml_library):  # noqa: F811
    return Cluster(jobs, nvml_library)
