"""Faster ways to compute some ops where XLA's own is slow.

Each decorates a plain definition, which stays the reference: see `lowering`.
"""
