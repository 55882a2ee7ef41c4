"""Carries out a call to an op: unwraps its operands, then runs it or records it."""
