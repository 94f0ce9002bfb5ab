"""Process groups, and tensor, sequence and pipeline parallelism."""
