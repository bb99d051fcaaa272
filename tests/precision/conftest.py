from tests.megatron.harness.fixtures import jobs  # noqa: F401
