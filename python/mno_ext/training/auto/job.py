"""A call of `fit` that has several stages, with one budget and one checkpoint for them all."""

import copy
import math
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mno_ext.data import Dataset, Split
from mno_ext.models import Surrogate, load, save
from mno_ext.models.datasets import output_chunks
from mno_ext.training.auto.networks import CHOSE, TRYING, run_network
from mno_ext.training.budget import Budget
from mno_ext.training.checkpoint import Checkpoints, State, describe_data, differences
from mno_ext.training.history import History, Record
from mno_ext.training.options import Options
from mno_ext.training.processes import Processes
from mno_ext.training.skill import FitWarning

# A kernel takes no steps. With a budget of steps, each buys it the work of this many seconds.
STEP_SECONDS, MOST_SECONDS = 0.03, 120.0
# The share of the seconds by which the networks are to be trained: without bands, and with them.
FINISHED = 0.96, 0.88


class Trained(NamedTuple):
    """A model, with its predictions for samples that it did not learn from."""

    model: Surrogate
    samples: Tensor  # rising
    y: Tensor  # (n, J, C)
    spread: Tensor | None  # (n, C)
    settings: State
    records: list[Record]

    def at(self, samples: Tensor) -> Tensor:
        return self.y[torch.searchsorted(self.samples, samples)]

    def to_state(self) -> State:
        records = list(map(asdict, self.records))
        return self._asdict() | {"model": to_bytes(self.model), "records": records}

    @classmethod
    def of_state(cls, state: State) -> "Trained":
        records = [Record(**each) for each in state["records"]]
        return cls(**state)._replace(model=from_bytes(state["model"]), records=records)


def to_bytes(model: Surrogate) -> Tensor:
    """Its file, which a checkpoint can hold."""
    with tempfile.TemporaryDirectory() as folder:
        save(model, path := Path(folder) / "model")
        return torch.from_numpy(np.fromfile(path, np.uint8))


def from_bytes(stored: Tensor) -> Surrogate:
    with tempfile.TemporaryDirectory() as folder:
        stored.numpy().tofile(path := Path(folder) / "model")
        return load(path)


@dataclass
class Job:
    """A resumed job repeats its decisions, from the stages that its checkpoint holds."""

    data: Dataset
    options: Options
    budget: Budget
    device: torch.device
    processes: Processes
    checkpoints: Checkpoints
    notes: list[str] = field(default_factory=list)
    steps: int = 0  # that finished stages took
    stages: State = field(default_factory=dict)
    identity: State = field(default_factory=dict)  # what a checkpoint must share with the job

    def __post_init__(self) -> None:
        self.saved: State = (self.checkpoints.saved or {}).get("auto", {})

    def check_checkpoint(self, model: str) -> None:
        """Each run checks its own settings too, but only once the stages before it are read."""
        options, budget = self.options, self.budget
        self.identity = {"model": model, "seconds": budget.seconds, "steps": budget.steps}
        self.identity["seed"] = int(options.seed)
        self.identity["coverage"] = options.coverage and float(options.coverage)
        if (saved := self.checkpoints.saved) is None:
            return
        theirs = {name: text for name, text in saved["data"].items() if name != "schema"}
        settings = self.saved.get("settings", self.identity | {"model": saved["settings"]["model"]})
        pairs = {"data": (theirs, describe_data(self.data)), "settings": (settings, self.identity)}
        for part, (there, here) in pairs.items():
            if found := differences(there, here):
                raise ValueError(
                    f"cannot resume: {self.checkpoints.path} has other {part}: {found}"
                )

    def say(self, sentence: str) -> None:
        self.notes.append(sentence)
        if self.options.progress and self.processes.rank == 0:
            print(sentence, file=sys.stderr)

    @property
    def worth(self) -> float:
        """The whole budget, in seconds of a kernel's work."""
        return self.budget.seconds or min(MOST_SECONDS, STEP_SECONDS * (self.budget.steps or 0))

    def deadline(self, share: float) -> float:
        return self.budget.started + share * (self.budget.seconds or math.inf)

    def stage(self, name: str, work: Callable[[], Trained]) -> Trained:
        """The result of `work`, or what it gave before the job was interrupted."""
        if (state := self.saved.get("stages", {}).get(name)) is not None:
            found = Trained.of_state(state)
        else:
            found = work()
            state = found.to_state() if self.checkpoints.path and not self.processes.rank else {}
        self.stages[name] = state
        found.model.to(self.device)
        return found

    def decide(self, name: str, work: Callable[[], float]) -> float:
        """A number that is found once, by the leader."""
        known = self.saved.get("stages", {})
        self.stages[name] = known[name] if name in known else self.processes.lead(work)
        return self.stages[name]

    def run(
        self, name: str, model: str | Surrogate, budget: Budget, split: Split | None = None
    ) -> tuple[Surrogate, History]:
        """Train one network."""
        checkpoints = copy.copy(self.checkpoints)
        if self.saved and self.saved["running"] != name:
            checkpoints.saved = None
        is_whole = budget is self.budget
        before = self.saved["before"] if self.saved and checkpoints.saved else self.budget.elapsed()
        state = {"settings": self.identity, "running": name, "before": before}
        checkpoints.outer = {"auto": state | {"stages": self.stages}}
        options = replace(
            self.options, resume=self.options.resume and (is_whole or bool(checkpoints.saved))
        )
        options = options if is_whole else replace(options, coverage=None)
        given = self.data, model, options, budget, self.device, self.processes, checkpoints
        return run_network(*given, split, CHOSE if is_whole else TRYING)

    def network(
        self, name: str, model: str | Surrogate, split: Split, share: float, scored: Tensor
    ) -> Trained:
        """A stage that trains on `split`, with this share of what is left of the budget."""

        def work() -> Trained:
            with warnings.catch_warnings():  # only the final model's skill matters
                warnings.filterwarnings("ignore", ".* no better than the mean", FitWarning)
                trained, history = self.run(name, model, self._part(name, share), split)
            y = torch.cat([y for _, _, y in output_chunks(trained, self.data, scored)])
            y = self.processes.lead(lambda: y)  # so that all processes decide alike
            return Trained(trained, scored, y, None, history.settings, history.records)

        found = self.stage(name, work)
        self.steps += found.settings["steps"] or 0
        return found

    def _part(self, name: str, share: float) -> Budget:
        if self.budget.seconds is None:
            return Budget(None, max(1, int(share * ((self.budget.steps or 0) - self.steps))))
        if self.saved.get("running") == name and (saved := self.checkpoints.saved):
            self.budget.started = time.perf_counter() - self.saved["before"] - saved["seconds"]
            return Budget(saved["settings"]["seconds"], None)
        left = self.budget.seconds * FINISHED[bool(self.options.coverage)] - self.budget.elapsed()
        return Budget(self.processes.lead(lambda: max(0.05, share * left)), None)
