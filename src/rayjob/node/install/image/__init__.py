"""Packages that `rayjob image` installs in an image, and how jobs use them."""
