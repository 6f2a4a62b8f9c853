"""The files that a job gets from other runs: `inputs`, and what a resume or a retry restores."""
