"""The built-in kernels, each beside its plain-JAX reference. Importing a file registers it.

They import Pallas only when they are traced, because `import maxjax` imports them.
"""

from maxjax.custom.kernels import _kv_cache, _max_names, _rows  # noqa: F401

__all__: list[str] = []
