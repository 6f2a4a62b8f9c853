"""Implements `rayjob init`."""
