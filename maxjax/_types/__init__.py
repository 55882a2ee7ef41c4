"""Descriptions of tensors, without data: dims, shapes, devices, layouts and types."""
