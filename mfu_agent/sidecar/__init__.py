"""The agent process's entry point, and the aggregator that rank 0 can host."""
