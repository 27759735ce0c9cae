"""What a study found: estimates with intervals, a table, and where to spend the next samples."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from mno_ext.analysis.evaluation import percent
from mno_ext.analysis.studies.intervals import Interval, log_contrast, mean_interval, ratio_interval
from mno_ext.analysis.studies.setting import Setting
from mno_ext.theory import generalization_rate

SIZES = ("n_alpha", "n_u", "n_x", "width")  # the variables for which a power law makes sense
RATE_FROM = 16  # log n / log log n grows only from n = e^e


@dataclass(frozen=True)
class Run:
    """One model, fitted to one training set and scored on its repeat's test set."""

    setting: Setting
    repeat: int
    error: float  # the mean squared error, in physical units
    relative_l2: float | None
    samples: int  # those that were fitted, so without `fit`'s validation
    parameters: int


@dataclass(frozen=True)
class Advice:
    """Whether to add tasks or inputs. The intervals are the error's factor per doubling of each."""

    choice: Literal["tasks", "inputs", "undecided"]
    text: str
    tasks: Interval | None = None
    inputs: Interval | None = None


@dataclass(frozen=True)
class Study:
    """The runs of sweeps that each vary one quantity of the `base` setting."""

    base: Setting
    sweep: dict[str, list[Any]]
    runs: list[Run]
    method: str
    d_W: int = 1
    d_U: int = 1
    overlap: float = 0.0  # see `log_contrast`

    def _runs(self, setting: Setting) -> list[Run]:
        runs = sorted((r for r in self.runs if r.setting == setting), key=lambda run: run.repeat)
        if not runs:
            raise ValueError(f"this study did not run {setting}")
        return runs

    def errors(self, setting: Setting | None = None) -> list[float]:
        """Each repeat's mean squared test error, by default in the base setting."""
        return [run.error for run in self._runs(setting or self.base)]

    def estimate(self, setting: Setting | None = None) -> Interval:
        """The expected generalization error of Def. 2.7."""
        return mean_interval(self.errors(setting), self.overlap)

    def exponent(self, variable: str) -> Interval:
        """The p of the best fit of error = c * variable^p over that variable's sweep."""
        if variable not in SIZES or len(self.sweep.get(variable, ())) < 2:
            raise ValueError(f"an exponent needs a sweep of one of {', '.join(SIZES)}")
        values = self.sweep[variable]
        centred = np.log(values) - np.log(values).mean()
        errors = [self.errors(self.base.having(variable, value)) for value in values]
        return log_contrast(errors, centred / (centred @ centred), self.overlap)

    def theory(self) -> dict[int, float]:
        """Theorem 3.4's rate by n_alpha. Its unknown constant is matched at the first of them."""
        sizes = [n for n in self.sweep.get("n_alpha", ()) if n >= RATE_FROM]
        if len(sizes) < 2:
            return {}
        rates = {n: generalization_rate(n, d_W=self.d_W, d_U=self.d_U).value for n in sizes}
        constant = self.estimate(self.base.having("n_alpha", sizes[0])).value / rates[sizes[0]]
        return {n: constant * rate for n, rate in rates.items()}

    @property
    def advice(self) -> Advice:
        """Should the next simulations be new tasks, or more inputs per task?

        Compares the error's slope against the number of fitted samples along the two sweeps, in
        the step above the base setting if both have one, and otherwise in the step below.
        """
        steps = self._steps(above=True) or self._steps(above=False)
        if steps is None:
            return Advice(
                "undecided",
                "This study cannot say: it needs sweeps of both n_alpha and n_u, with values on "
                "the same side of the base setting.",
            )
        errors = [self.errors(setting) for setting in (*steps, self.base)]
        a, b = (1 / math.log2(self._samples(step) / self._samples(self.base)) for step in steps)
        tasks, inputs, ratio = (
            log_contrast(errors, weights, self.overlap).exp()
            for weights in ([a, 0, -a], [0, b, -b], [a, -b, b - a])
        )
        evidence = (
            f"Near {self.base.n_alpha} tasks x {self.base.n_u} inputs, doubling the tasks "
            f"multiplies the error by {tasks:.2f}, and doubling the inputs per task by "
            f"{inputs:.2f}. The ratio of the two is {ratio:.2f}."
        )
        if ratio.high < 1 and tasks.high < 1:
            return Advice("tasks", f"New tasks. {evidence}", tasks, inputs)
        if ratio.low > 1 and inputs.high < 1:
            return Advice("inputs", f"More inputs per task. {evidence}", tasks, inputs)
        remedy = "More repeats would narrow the intervals."
        if min(tasks.high, inputs.high) >= 1:
            remedy = "Neither is shown to help: try more repeats, or more steps."
        return Advice("undecided", f"The intervals cannot tell. {evidence} {remedy}", tasks, inputs)

    def _samples(self, setting: Setting) -> float:
        return float(np.mean([run.samples for run in self._runs(setting)]))

    def _steps(self, above: bool) -> list[Setting] | None:
        """The nearest setting with more, or fewer, samples on each of the two sweeps."""
        steps, sign, here = [], 1 if above else -1, self._samples(self.base)
        for variable in ("n_alpha", "n_u"):
            settings = (self.base.having(variable, n) for n in self.sweep.get(variable, [])[::sign])
            step = next((s for s in settings if sign * (self._samples(s) - here) > 0), None)
            if step is None:
                return None
            steps.append(step)
        return steps

    def rows(self) -> list[dict[str, Any]]:
        """One dict for each swept value, as written to the CSV file."""
        rows, theory = [], self.theory()
        for variable, values in self.sweep.items():
            for value in values:
                setting = self.base.having(variable, value)
                runs, estimate = self._runs(setting), self.estimate(setting)
                ratio = ratio_interval(self.errors(setting), self.errors(), self.overlap)
                relative = [run.relative_l2 for run in runs if run.relative_l2 is not None]
                rows.append(
                    {"variable": variable, "value": value}
                    | dict(zip(("error", "low", "high"), estimate, strict=True))
                    | dict(zip(("ratio", "ratio_low", "ratio_high"), ratio, strict=True))
                    | {
                        "relative_l2": float(np.mean(relative)) if relative else None,
                        "parameters": runs[0].parameters,
                        "theory": theory.get(value) if variable == "n_alpha" else None,
                    }
                )
        return rows

    def table(self) -> str:
        """The rows in Markdown."""
        lines = [["Sweep", "Squared error", "Ratio to base", "Relative L2", "Parameters", "Theory"]]
        for row in self.rows():
            is_base = row["value"] == getattr(self.base, row["variable"])
            ratio = Interval(row["ratio"], row["ratio_low"], row["ratio_high"])
            lines.append(
                [
                    f"{row['variable']} = {row['value']:g}",
                    f"{Interval(row['error'], row['low'], row['high']):.3g}",
                    "base" if is_base else f"{ratio:.2f}",
                    percent(row["relative_l2"]),
                    f"{row['parameters']:,}",
                    "" if row["theory"] is None else f"{row['theory']:.3g}",
                ]
            )
        return markdown_table(lines if self.theory() else [line[:-1] for line in lines])

    def __str__(self) -> str:
        parts = [self.method, self.table()]
        swept = [name for name in SIZES if len(self.sweep.get(name, ())) > 1]
        if swept:
            laws = "; ".join(f"{name} {self.exponent(name):.2f}" for name in swept)
            parts.append(f"Exponent of a fitted power law: {laws}.")
        if self.theory():
            parts.append(
                f"Theory is the worst-case rate of Theorem 3.4 with d = {max(self.d_W, self.d_U)}. "
                "Its constant is unknown and matched to its first row, so only its shape counts."
            )
        elif "n_alpha" in swept:
            parts.append(
                f"Theorem 3.4's rate is not shown: it needs two values of n_alpha from {RATE_FROM} "
                "up, because below that its formula worsens as tasks are added."
            )
        return "\n\n".join([*parts, f"New tasks, or more inputs per task? {self.advice.text}"])


def markdown_table(rows: list[list[str]]) -> str:
    """A table that also reads well in a terminal. The first row is the head."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)
