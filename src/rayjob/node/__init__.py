"""The launcher, which is uploaded with each job and runs on the nodes' own Python (3.9 or later).

It imports only the standard library and Ray's dependencies. Its modules import each other and
`protocol` relatively, because the parent package is named `rayjob_node` on a node.
"""
