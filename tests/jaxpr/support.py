import json

import jax
import numpy as np
from safetensors import safe_open

import maxjax
from maxjax import TensorType
from maxjax import functional as F


def compiled(function, *types, **options):
    return maxjax.compile(F.from_jax(function), *(TensorType(*x) for x in types), **options)


def assert_as_jax(got, want, tolerance=1e-4):
    got, want = (jax.tree.leaves_with_path(x, lambda y: hasattr(y, "dtype")) for x in (got, want))
    for (path, own), (_, wanted) in zip(got, want, strict=True):
        own, wanted, where = np.asarray(own), np.asarray(wanted), jax.tree_util.keystr(path)
        assert (own.shape, own.dtype) == (wanted.shape, wanted.dtype), where
        if own.dtype.kind in "biu":
            np.testing.assert_array_equal(own, wanted, where)
        else:
            wide = np.complex128 if own.dtype.kind == "c" else np.float64
            np.testing.assert_allclose(
                own.astype(wide), wanted.astype(wide), tolerance, tolerance, err_msg=where
            )


def saved_ops(model, path):
    """Returns the ids of the ops in a model's file, those of its branches and loops included."""
    model.save(path)
    with safe_open(path, "np") as file:
        found = []
        json.loads(file.metadata()["model"], object_hook=lambda x: found.append(x.get("op")))
    return list(filter(None, found))


def compiles_of(model):
    return model.explain().count("Compiled for")
