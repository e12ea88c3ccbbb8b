"""Channel groups, pruning, resizing and FLOPs.

Clients need only `layout` and `resize`, so this package imports nothing itself.
"""
