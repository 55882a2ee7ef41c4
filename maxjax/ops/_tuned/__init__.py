"""Faster ways to compute some ops on a CPU, where XLA's own is slow.

Each module decorates a plain definition, which stays the reference: see `lowering`.
"""
