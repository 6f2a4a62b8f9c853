"""Setup of a node for a job: its virtual environments, container image and start scripts."""
