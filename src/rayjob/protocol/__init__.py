"""The frozen, typed values and the helpers that the client and the nodes share.

This package is uploaded with `node`, so it uses only Python 3.9, the standard library, `packaging`
and relative imports. The codec evaluates annotations on Python 3.9, hence `Optional`.
"""
