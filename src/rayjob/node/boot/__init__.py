"""Standalone scripts that run before the launcher or outside it, from copies of their source.

They have comments instead of docstrings, since `uploads.read_boot_script` removes comment lines.
"""
