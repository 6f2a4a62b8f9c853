"""Builds a bundle (locked packages, wheels and files) from a project and its settings."""
