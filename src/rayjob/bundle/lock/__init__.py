"""Resolves the packages that a job needs from uv.lock."""
