"""Finds the files of a checkpoint, and reads their headers and their tensors' bytes."""
