"""The mask that tells an optimizer what to train."""

from typing import TypeVar

import jax

from maxjax.nn import _marks, _tree

_T = TypeVar("_T")


def trainable(model: _T) -> _T:
    """Returns a module, or a pytree of them, with False for each frozen parameter and buffer.

    Every other leaf is True. Give optax the function itself, as the labels of `multi_transform`.

    Example:
        >>> from maxjax import nn
        >>> jax.tree.leaves(nn.trainable(nn.BatchNorm(2).freeze("bias")))
        [True, False, False, False]
    """

    def mask(node: object) -> object:
        if not isinstance(node, _tree.Branch):
            return True
        fixed = _marks.marked(node, _marks.FROZEN, _marks.BUFFERS)
        tensors, skeleton = _tree.take_apart(node)
        flags = (jax.tree.map(lambda _, x=x: id(x) not in fixed, x) for x in tensors.values())
        return _tree.rebuild(skeleton, flags)

    return jax.tree.map(mask, model, is_leaf=lambda node: isinstance(node, _tree.Branch))
