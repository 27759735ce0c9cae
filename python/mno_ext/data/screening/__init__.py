"""Find the runs that failed, were never written or lie wildly out, and stop or drop them."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from mno_ext.data.dataset import Dataset
from mno_ext.data.run_names import BadRuns, check_bad_runs, run_name, run_names
from mno_ext.data.screening import checks
from mno_ext.data.screening.context import Context
from mno_ext.data.screening.summaries import Summary, summarise

# Bad runs that a message describes, each in a line.
MAX_DESCRIBED = 8


class _Finding(NamedTuple):
    role: str
    title: str
    columns: slice
    reason: str
    value: float
    factor: float


@dataclass(frozen=True)
class Screening:
    """The bad runs of a dataset. As text, it names each with its quantity and value."""

    data: Dataset
    findings: dict[int, _Finding]

    @property
    def samples(self) -> list[int]:
        return sorted(self.findings)

    def __str__(self) -> str:
        data, samples = self.data, self.samples
        lines = [f"{len(samples)} of {len(data)} runs look{'s' * (len(samples) == 1)} wrong:"]
        reasons: dict[tuple[str, str], list[int]] = {}
        for sample in samples:
            finding = self.findings[sample]
            reasons.setdefault((finding.title, finding.reason), []).append(sample)
        for own in list(reasons.values())[:MAX_DESCRIBED]:
            name = run_name(data.schema, data.sample_shape, own[0])
            lines.append(f"  sample {name}: {self._describe(own[0])}")
            if own[1:]:
                lines.append(f"    likewise {run_names(data.schema, data.sample_shape, own[1:])}")
        if rest := sum(map(len, list(reasons.values())[MAX_DESCRIBED:])):
            lines.append(f"  and {rest} more")
        return "\n".join(lines)

    def _describe(self, sample: int) -> str:
        data, (role, title, columns, reason, value, factor) = self.data, self.findings[sample]
        values = data.read(role, data.rows_of(role, torch.tensor([sample])))[0].numpy()
        is_input, place = role in ("alpha", "u"), ""
        values = values[columns, None] if is_input else values.reshape(len(values), -1)[:, columns]
        index = int((values == value).any(1).argmax())
        if data.source_rows is not None and not is_input:
            place = f" in row {data.source_rows[sample, index] + 1} below the table's header"
        elif len(values) > 1:
            place = f" at {'sensor' if is_input else 'point'} {index}"
        shown = {"value": f"{value:.6g}", "factor": f"{float(f'{factor:.2g}'):,g}"}
        return f"{title} {reason.format(shown['value'] + place, **shown)}"


def screen(data: Dataset) -> Screening:
    """Judge every run, in one pass over the data. Each check sees those that the others left."""
    samples, findings = data.counted_samples().numpy(), dict[int, _Finding]()
    quantities = summarise(data, torch.from_numpy(samples))

    def remove(found: Iterable[tuple[Summary, Iterable[checks.Suspects]]]) -> bool:
        """Note the suspects, and return whether any run is left."""
        nonlocal samples, quantities
        sound = np.ones(len(samples), bool)
        for quantity, suspects in found:
            for runs, reason, values, factors in suspects:
                for run in np.flatnonzero(runs & sound):
                    factor = 0.0 if factors is None else factors[run]
                    known = (quantity.role, quantity.title, quantity.columns)
                    findings[int(samples[run])] = _Finding(*known, reason, values[run], factor)
                sound &= ~runs
        if not sound.all():
            samples, quantities = samples[sound], [each[sound] for each in quantities]
        return bool(sound.any())

    def inputs() -> list[Summary]:
        return [each for each in quantities if each.role != "y"]

    def outputs() -> list[Summary]:
        return [each for each in quantities if each.role == "y"]

    def ids() -> Sequence[np.ndarray]:
        return data.task_ids().numpy()[samples], data.input_ids().numpy()[samples]

    def context() -> Context:
        return Context(inputs(), len(samples), ids)

    with np.errstate(all="ignore"):
        if not remove((each, checks.fill_values(each)) for each in quantities):
            return Screening(data, findings)
        for each in quantities:
            each.accept_fills()
        known = context()
        if data.y is not None:
            remove([(outputs()[0], checks.unwritten_end(outputs(), known))])
        remove((each, checks.outlying_inputs(each, outputs())) for each in inputs())
        for check in (checks.flat_outputs, checks.outlying_outputs):
            if len(samples) > checks.FEWEST_RUNS:
                known = known if known.count == len(samples) else context()
                remove((each, check(each, known)) for each in outputs())
        if len(samples):
            remove((each, checks.lost_signs(each)) for each in outputs())
    return Screening(data, findings)


def screened(data: Dataset, bad_runs: BadRuns) -> Dataset:
    """`data` to train on: an error if it has bad runs, or else with those dropped, or kept."""
    check_bad_runs(bad_runs)
    if bad_runs == "keep" or not (found := screen(data)).samples:
        return data
    remedy = "If they are right, pass --bad-runs keep (bad_runs='keep')."
    if any("missing" in finding.reason for finding in found.findings.values()):
        remedy += " `mno convert --missing VALUE` leaves out only the points with that value."
    if len(found.samples) == len(data.counted_samples()):
        raise ValueError(f"{found}\nNo run would be left. {remedy}")
    if bad_runs == "stop":
        dropping = "Mend them, or leave them out with --bad-runs drop (bad_runs='drop' in Python)."
        raise ValueError(f"{found}\n{dropping} {remedy}")
    warnings.warn(f"dropped, because {found}", stacklevel=4)
    return data.without(torch.tensor(found.samples))
