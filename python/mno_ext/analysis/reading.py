"""What a model is asked about: a data file, a solver's files, a table, or values by name."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from mno_ext.data import Dataset
from mno_ext.data.run_names import BadRuns, check_bad_runs
from mno_ext.models import Rollout, Surrogate

Path = str | os.PathLike[str]
Data = Dataset | Path | Sequence[Path]


def read_for(
    model: Surrogate,
    data: Data = (),
    values: Mapping[str, Any] | None = None,
    *,
    outputs: bool = False,
    parameters: bool = True,
    bad_runs: BadRuns | None = None,
    grids: Mapping[str, Any] | None = None,
    **options: Any,
) -> Dataset:
    """The samples in one or more files, read as the model's training files were.

    Args:
        data: A data file, a solver's files, or a table with a column for each parameter. Where it
            gives no points, they are the model's training points.
        values: Inputs and coordinates by name, in place of those in the files.
        outputs: Whether the files' outputs are needed, as for `evaluate`.
        parameters: Whether alpha is needed. If not, the result's alpha only tells tasks apart.
        bad_runs: "drop" leaves out the runs with NaN or infinity, which are otherwise an error.
        grids, options: A `Grid` by axis, and the arguments of `ReadOptions`, in place of the ones
            that the training files had.
    """
    from mno_ext.data.conversion.rereading import read_like

    if isinstance(data, Dataset):
        if values:
            raise ValueError("a Dataset has its own inputs, so none can be set")
        return data
    paths = [data] if isinstance(data, str | os.PathLike) else data
    if not isinstance(paths, Sequence) or not all(isinstance(p, str | os.PathLike) for p in paths):
        raise TypeError(f"data must be a Dataset, or the names of files; got {type(data).__name__}")
    points = None if model.points is None else model.points.numpy()
    check_bad_runs(bad_runs or "stop")
    given = model.schema, points, paths, values or {}, grids or {}, options
    has_signals = isinstance(model, Rollout) and bool(model.lags)  # which may be of any length
    return read_like(*given, outputs, bad_runs, parameters, aligns=not has_signals)
