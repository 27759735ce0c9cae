"""Count clipped outputs and unsupported samples, and say what was new about those."""

import warnings
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from mno_ext.models.support.findings import Finding


class PredictionWarning(UserWarning):
    """Outputs were clipped, or samples lie outside what the model has seen."""


def marks_of(findings: Sequence[Finding], count: int) -> Tensor:
    """(count,): the rows that have any of these findings."""
    return torch.stack([torch.zeros(count, dtype=torch.bool), *(f.rows for f in findings)]).any(0)


@dataclass
class Cautions:
    """Counts over the samples predicted so far."""

    samples: int = 0
    outputs: int = 0
    clipped: int = 0
    unsupported: int = 0
    outside: dict[str, int] = field(default_factory=dict)  # samples, by array name
    # By the arrays and the kind of a finding: its samples, and the first of them in words.
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    examples: dict[tuple[str, str], str] = field(default_factory=dict)

    def note(self, numbers: Tensor, findings: Sequence[Finding]) -> Tensor:
        """Count the findings about the samples with these numbers, and return their marks."""

        def count(chosen: Sequence[Finding]) -> int:
            return int(marks_of(chosen, len(numbers)).sum())

        self.unsupported += count(findings)
        for role in dict.fromkeys(role for each in findings for role in each.roles):
            own = count([each for each in findings if role in each.roles])
            self.outside[role] = self.outside.get(role, 0) + own
        for roles, kind in dict.fromkeys(each[:2] for each in findings):
            alike = [each for each in findings if each[:2] == (roles, kind)]
            self.counts[key := (" and ".join(roles), kind)] += count(alike)
            if key not in self.examples:
                row = int(alike[0].rows.nonzero()[0])
                self.examples[key] = f"sample {int(numbers[row])} has {alike[0].example(row)}"
        return marks_of(findings, len(numbers))

    def reasons(self, only: Collection[tuple[str, str]] | None = None) -> list[str]:
        return [
            f"{name} {kind} in {count} of {self.samples} samples ({self.examples[name, kind]})"
            for (name, kind), count in self.counts.items()
            if only is None or (name, kind) in only
        ]

    def warn(self, clip: float | None, only: Collection[tuple[str, str]] | None = None) -> None:
        messages = []
        if reasons := self.reasons(only):
            total = f"{self.unsupported} of {self.samples} predictions are unsupported"
            messages.append(f"{'; '.join(reasons)}; so {total}, and may be far off")
        if self.clipped:
            messages.append(f"{self.clipped} of {self.outputs} outputs were clipped to +-{clip:g}")
        for message in messages:
            warnings.warn(message, PredictionWarning, stacklevel=3)
