"""Loads a job's settings from pyproject.toml, flags and environment variables."""
