"""Runs whose shape changes are learned on one reference shape."""

from collections.abc import Callable
from dataclasses import replace

from mno_ext.data import Dataset
from mno_ext.models import Morphed, Surrogate
from mno_ext.models.datasets import align
from mno_ext.models.morphed import is_morphable, reference_data
from mno_ext.training.options import Options


def on_reference_shape(
    data: Dataset, model: str | Surrogate, options: Options
) -> tuple[Dataset, str | Surrogate, Options, Callable[[Surrogate], Surrogate]]:
    """What to train, and the function that makes the result take physical points again.

    A model of the user's own stays in physical coordinates, and so does one that an option ties to
    them, such as a residual or a period.
    """
    is_tied = options.equations or options.bounds or options.architecture.get("periodic")
    is_tied = is_tied or options.exact
    given = model if isinstance(model, Morphed) else None
    if given is not None:
        if is_tied:
            raise ValueError("a model of a changing shape takes no physics, exact or bounds")
        data, model = align(given, data), given.member
    elif is_tied or not isinstance(model, str) or not is_morphable(data.schema):
        return data, model, options, lambda trained: trained

    def wrapped(member: Surrogate) -> Surrogate:
        result = given if given is not None and member is given.member else Morphed(member)
        return result.to(member._like().device)

    if callback := options.callback:
        options = replace(options, callback=lambda each, record: callback(wrapped(each), record))
    return reference_data(data), model, options, wrapped
