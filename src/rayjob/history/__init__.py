"""Records submitted jobs so that they can be rerun."""
