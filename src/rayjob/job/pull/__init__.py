"""Lists and downloads the files that a job created or modified."""
