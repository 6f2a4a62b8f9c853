"""`preload`: the driver and workers are forked from a server that has imported their slow modules.

Unlike the rest of the launcher, this package runs on the job's own Python. Of the launcher's other
modules it imports only `process_tag` and `daemon`.
"""
