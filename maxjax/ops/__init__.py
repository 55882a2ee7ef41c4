"""The ops, as functions on `jax.Array`s, one file to a family.

Nothing here is public under this name: `maxjax.functional` exports it.
"""

__all__: list[str] = []
