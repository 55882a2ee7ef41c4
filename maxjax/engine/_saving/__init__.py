"""Saved models. docs/saved-models.md specifies the formats, which every release must read."""
