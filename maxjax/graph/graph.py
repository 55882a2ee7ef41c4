"""`Graph`, at MAX's import path."""

from maxjax._graph.graph import Graph

__all__ = ["Graph"]
