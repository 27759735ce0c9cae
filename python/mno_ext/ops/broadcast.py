"""Broadcasting without copies: any two sets of leading axes as groups x left x right."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def reshaped(tensor: Tensor, *shape: int) -> Tensor:
    """Even a view that changes nothing costs a node of the backward pass. A compiler drops
    it anyway, and comparing sizes would tie its graph to them."""
    unchanged = not torch.compiler.is_compiling() and tensor.shape == shape
    return tensor if unchanged else tensor.reshape(shape)


class Pairing:
    """Sorts axes into those on which both operands vary, only the left, and only the right."""

    def __init__(self, left: Sequence[int], right: Sequence[int]) -> None:
        axes = range(len(left))
        both = [a for a in axes if left[a] == right[a]]
        only_left = [a for a in axes if left[a] != right[a] and right[a] == 1]
        only_right = [a for a in axes if left[a] != right[a] and right[a] != 1]
        self.shape = [right[a] if a in only_right else left[a] for a in axes]
        self.groups = math.prod([left[a] for a in both])
        self.left = math.prod([left[a] for a in only_left])
        self.right = math.prod([right[a] for a in only_right])
        self._order = both + only_left + only_right
        self._in_order = self._order == list(axes)

    def arrange(self, tensor: Tensor, *shape: int) -> Tensor:
        """Sort the leading axes of `tensor`, then give it `shape`."""
        if not self._in_order:
            tensor = tensor.permute(*self._order, *range(len(self._order), tensor.ndim))
        return reshaped(tensor, *shape)

    def keeps(self, other: "Pairing") -> bool:
        """Whether `other.arrange` after this one's `restore` would move no entry."""
        return self._in_order and other._in_order and self.shape == other.shape

    def restore(self, tensor: Tensor, *trailing: int) -> Tensor:
        """Undo `arrange` for a tensor that has one entry of shape `trailing` per pair."""
        tensor = reshaped(tensor, *[self.shape[a] for a in self._order], *trailing)
        if self._in_order:
            return tensor
        inverse = [self._order.index(a) for a in range(len(self._order))]
        return tensor.permute(*inverse, *range(len(inverse), tensor.ndim))
