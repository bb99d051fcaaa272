"""Takes the agents' reports over gRPC, and refuses those that can't be true."""
