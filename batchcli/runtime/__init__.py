"""What a run is lent: threads, a cluster, memory and storage."""
