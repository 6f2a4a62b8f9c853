"""Builds wheels of the packages that come from directories and git repositories."""
