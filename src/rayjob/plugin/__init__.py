"""Makes `uv build` write a bundle: a wrapper for any build backend, and a Hatch hook."""
