"""Broadcasting without copies: any two sets of leading axes as groups x left x right."""

import math
from collections.abc import Sequence

from torch import Tensor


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
        return tensor.reshape(shape)

    def restore(self, tensor: Tensor, *trailing: int) -> Tensor:
        """Undo `arrange` for a tensor that has one entry of shape `trailing` per pair."""
        tensor = tensor.reshape(*[self.shape[a] for a in self._order], *trailing)
        if self._in_order:
            return tensor
        inverse = [self._order.index(a) for a in range(len(self._order))]
        return tensor.permute(*inverse, *range(len(inverse), tensor.ndim))
