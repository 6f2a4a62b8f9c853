"""Finds, hashes and collects the files that a job created or modified."""
