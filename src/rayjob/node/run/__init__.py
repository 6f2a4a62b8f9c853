"""Starting and supervising a job's driver and workers."""
