"""A grpc.aio server that only acknowledges reports, with gRPC's and Python's defaults.

Its arguments are an address and the report interval. It answers each line of input with the number
of reports so far.
"""

import asyncio
import sys

import grpc

from mfu_agent.runtime import raise_file_limit
from mfu_agent.wire import pb
from mfu_agent.wire.connection import SERVICE


async def serve(address, interval_seconds):
    count = 0

    async def report(requests, _context):
        nonlocal count
        async for request in requests:
            count += 1
            yield pb.ReportResponse(sequence=request.sequence, interval_seconds=interval_seconds)

    method = grpc.stream_stream_rpc_method_handler(
        report, pb.ReportRequest.FromString, pb.ReportResponse.SerializeToString
    )
    handler = grpc.method_handlers_generic_handler(SERVICE, {"Report": method})
    server = grpc.aio.server(handlers=[handler])
    server.add_insecure_port(address)
    await server.start()
    print("listening", flush=True)
    while await asyncio.to_thread(sys.stdin.readline):
        print(count, flush=True)


if __name__ == "__main__":
    raise_file_limit()
    asyncio.run(serve(sys.argv[1], float(sys.argv[2])))
