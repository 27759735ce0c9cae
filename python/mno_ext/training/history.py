"""What happened during a fit."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from mno_ext._files import atomic_write
from mno_ext.data import Split
from mno_ext.data.split import OutOfFold

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Record:
    """One validation. Losses are mean squared errors in standardized units, or else a user's loss
    over its value for predicting the mean. With no solved runs they are residuals, likewise."""

    step: int
    seconds: float
    train_loss: float  # the mean over the steps since the previous record
    validation_loss: float
    eligible: bool = True  # False while theta is being pruned, or old tasks may have been lost


@dataclass(frozen=True)
class History:
    """The settings, the split and the loss curves of one run."""

    settings: dict[str, Any]
    split: Split
    records: list[Record]
    beats_mean: bool = True  # on validation, against the mean of the training outputs

    @property
    def best(self) -> Record:
        """The record whose weights the model has."""
        eligible = [record for record in reversed(self.records) if record.eligible]
        return min(eligible, key=lambda record: record.validation_loss)

    @property
    def of_residual(self) -> bool:
        """Whether there were no solved runs, so that the losses are residuals, not errors in y."""
        return self.settings.get("validation") == "residual"

    @property
    def out_of_fold(self) -> OutOfFold | None:
        """Set if the model has seen its validation samples, so that only these may be scored."""
        return self.split.out_of_fold

    def to_dict(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "settings": self.settings,
            "beats_mean": self.beats_mean,
            "best": asdict(self.best),
            "records": [asdict(record) for record in self.records],
            "split": {
                "held_out": self.split.held_out,
                "description": self.split.description,
                "train": self.split.train.tolist(),
                "validation": self.split.validation.tolist(),
                "out_of_fold": self.out_of_fold and self.out_of_fold.description,
            },
        }

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write `to_dict()` as JSON."""
        with atomic_write(Path(path), overwrite=overwrite) as temporary:
            temporary.write_text(json.dumps(self.to_dict(), default=str) + "\n", encoding="utf-8")
