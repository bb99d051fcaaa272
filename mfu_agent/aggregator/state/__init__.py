"""What the aggregator knows: a cluster has runs, a run has attempts, and an attempt has ranks."""
