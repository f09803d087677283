"""The resources that a run works with: threads, a cluster, child processes and storage."""
