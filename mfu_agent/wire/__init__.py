"""All that agents and aggregators share: messages, their constants, and the connection."""

from mfu_agent.wire.v1 import telemetry_pb2 as pb

__all__ = ["pb"]
