"""One run of `fit`: its choices, its set-up and its end."""

import copy
import math
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from mno_ext.data import Dataset, Split, split_data
from mno_ext.data.batches import Batches, BatchShape
from mno_ext.data.stream import StreamedBatches, needs_streaming
from mno_ext.data.subsets import SUBSET_SAMPLES, SUBSET_VALUES, random_part
from mno_ext.models import (
    ConvBranch,
    ModalMNO,
    OperatorModel,
    Scaling,
    SpectralMNO,
    Support,
    Surrogate,
)
from mno_ext.models.configuration import summarize
from mno_ext.models.datasets import align
from mno_ext.models.exact.model import inside
from mno_ext.models.records import fingerprint
from mno_ext.models.spectral import spectral_part
from mno_ext.training import defaults, exact, gpu_batch, knowledge, seen, spectral, start
from mno_ext.training.budget import Budget
from mno_ext.training.calibration import reserve
from mno_ext.training.checkpoint import Checkpoints, State, describe_data
from mno_ext.training.constraints import Constraints
from mno_ext.training.finish import finish, record_accuracy, seconds_to_finish
from mno_ext.training.guessed_tasks import guess_records
from mno_ext.training.history import History
from mno_ext.training.loop import DivergenceError, Progress, Trainer
from mno_ext.training.loss import EvenLoss, RelativeLoss, choose_loss
from mno_ext.training.memory import affordable
from mno_ext.training.modal import basis, layout
from mno_ext.training.modal.loss import ModalLoss, solve_head
from mno_ext.training.objective import Objective
from mno_ext.training.old_tasks import OldSamples, old_samples
from mno_ext.training.options import Options
from mno_ext.training.output_choice import Choice, choose_outputs, wanted_kinds
from mno_ext.training.outputs import share_outputs
from mno_ext.training.physics import PhysicsLoss
from mno_ext.training.processes import Processes
from mno_ext.training.rehearsal import Rehearsal
from mno_ext.training.scaling import input_readings
from mno_ext.training.skill import check_skill
from mno_ext.training.soap import Soap
from mno_ext.training.support.setting import labelled_samples, supports

# The batches on which a user's loss is measured for predicting the mean.
UNIT_BATCHES = 8


class Run:
    """A resumed run, and each of several processes, repeats these choices and gets the same."""

    def __init__(
        self,
        data: Dataset,
        model: str | Surrogate,
        options: Options,
        budget: Budget,
        device: torch.device,
        processes: Processes,
        checkpoints: Checkpoints,
        split: Split | None = None,
        survey: layout.Survey | None = None,
    ) -> None:
        """A `split` takes the place of the one that the seed decides, and sets nothing aside.
        A `survey` of its training samples saves a modal model from making one."""
        data = align(model, data) if isinstance(model, Surrogate) else data
        self.data, self.budget, self.device = data, budget, device
        self.processes, self.checkpoints, saved = processes, checkpoints, checkpoints.saved
        checkpoints.header = {}
        self.split, self.held = _split(data, model, options) if split is None else (split, None)
        cores = saved["cores"] if saved else processes.lead(lambda: defaults.count_cores(device))
        size = defaults.choose_size(self.split.train, budget, cores)
        self.trainer: Trainer | None = None
        torch.default_generator.manual_seed(options.seed)
        self.is_ours, self.origin = isinstance(model, str), _origin(model, saved)
        self.kinds = wanted_kinds(options.output_scale, data.channels or 1)
        if model == "spectral":
            given = data, self.split.train, options.architecture, budget, cores
            model = affordable(lambda: spectral.new_model(*given), device)
        elif model == "modal":
            sizes = (
                options.architecture,
                layout.worth(budget, cores),
                survey,
                "log" not in self.kinds,
            )
            model = affordable(lambda: layout.new_model(data, self.split.train, *sizes), device)
        elif isinstance(model, str):
            convolutions = options.bounds is None  # the paper's bounds are for feed-forward nets
            arguments = (model, data, self.split.train, options.architecture, size, convolutions)
            model = affordable(
                lambda: defaults.new_model(*arguments, "log" not in self.kinds), device
            )
            self.data = data = align(model, data)  # a grid may be given to the model alone
        model = exact.wrap(model, data, options)
        if model.accuracy and model.accuracy.of_residual:  # it says nothing of the error in y
            model.accuracy = None
        equations = [replace(e, data=e.data.aligned_to(data.schema)) for e in options.equations]
        self.options = replace(options, physics=equations)
        self.mirrored = None  # the model whose symmetries this run finds
        if isinstance(model, SpectralMNO) and "symmetries" not in options.architecture:
            self.mirrored = model if self.origin is None and not equations else None
        for each in knowledge.learners(model) if self.origin is not None else ():
            if isinstance(each, SpectralMNO):
                each.set_symmetries(None)  # the new data need not have them
        self.model, self.architecture = model, summarize(model.config)
        self.recipe = defaults.choose_recipe(model, data, self.split.train, size)
        if (part := spectral_part(model)) is not None:
            self.recipe = spectral.choose_recipe(part, data, self.split.train, cores)
        self.on_coefficients = options.loss is None and basis.has_coefficients(model, data)
        if isinstance(model, ModalMNO) and self.on_coefficients:
            self.recipe = layout.choose_recipe(model)
        if self.origin is not None:
            self.recipe = replace(self.recipe, weight_decay=0.0, noise_decay=0.0)
        if options.learning_rate is not None:
            self.recipe = replace(self.recipe, learning_rate=options.learning_rate)
        self.samples = processes.shard(self.split.train, data.task_ids())
        if saved:  # a run keeps its batch on any device
            multiprocessors = saved.get("multiprocessors", 0)
        else:
            multiprocessors = processes.lead(lambda: gpu_batch.count_multiprocessors(device))
        if multiprocessors:
            self.recipe = replace(self.recipe, batch=self._batch_that_fills(multiprocessors))
        if checkpoints.path is not None or processes.size > 1:
            settings = self._settings()
            for name, value in settings.pop("architecture").items():
                settings[f"the model's {name}" if name in settings else name] = value
            meaning = replace(data.schema, reading=None, samples={}).to_bytes()
            described = describe_data(data) | {"schema": f"checksum {zlib.crc32(meaning.data):08x}"}
            checkpoints.identify(described, settings, cores)
            if multiprocessors:
                checkpoints.header["multiprocessors"] = multiprocessors

    def _batch_that_fills(self, multiprocessors: int) -> BatchShape:
        model, batch = self.model, self.recipe.batch
        if isinstance(model, ModalMNO) and self.on_coefficients:
            return gpu_batch.for_modal(model, batch, len(self.samples), multiprocessors)
        if (part := spectral_part(model)) is not None:
            return gpu_batch.for_spectral(part, batch, len(self.samples), multiprocessors)
        if isinstance(model, OperatorModel):
            return gpu_batch.for_separable(model, batch, self.data, self.samples, multiprocessors)
        return batch

    def complete(
        self, why: str | None = None, outputs: Choice | None = None
    ) -> tuple[Surrogate, History]:
        """`why` says how the model was chosen, and `outputs` are any that were chosen with it."""
        options, processes, saved = self.options, self.processes, self.checkpoints.saved
        if (trainer := self.trainer) is None:
            self.outputs = outputs or self.choose_outputs()
            self.budget.spent_steps = self.outputs.steps
            trainer = self._trainer(len(self.samples))
        elif self._few_samples() < len(self.samples):
            trainer.train = self._batches(trainer.loss)
        choice = saved.get("choice") if saved else why and [why]
        chosen = {"notes": self.outputs.notes, "steps": self.budget.spent_steps}
        self.checkpoints.header |= {"outputs": chosen, "choice": choice}
        learners = knowledge.learners(self.model)
        self._remember(learners)
        learned = self._supports(learners)  # now, so that the budget pays for it
        reserve = 0.0
        if self.budget.seconds is not None:
            reserve = seconds_to_finish(self.model, self.data, self.split, self.held)
            if self.mirrored is not None:
                passes = spectral.validations_for_symmetries(self.mirrored)
                reserve += passes * trainer.validation_seconds
            reserve = min(reserve, self.budget.seconds / 2)
        if saved:
            trainer.load_state_dict(saved)
        elif self.origin is not None:
            trainer.offer_start()
        rate = self.recipe.learning_rate
        if self.origin is not None and options.learning_rate is None:
            teachers = 0 if trainer.rehearsal else len(self.split.train)  # none of the old tasks
            rate = defaults.adapting_rate(rate, trainer.at.first_loss, teachers)
        readings = input_readings(self.data, self.split.train) if self.origin is None else []
        if speaks := options.progress and processes.rank == 0:
            print(
                *(choice or ()),
                *readings,
                *self.outputs.notes,
                f"Validating on {self.split.description}.",
                sep="\n",
                file=sys.stderr,
            )
            if options.resume:
                found = (
                    f"Resuming at step {trainer.at.step}" if saved else "No checkpoint to resume"
                )
                print(f"{found}.", file=sys.stderr)
        for each, support in zip(learners, learned, strict=True):
            each.bands, each.support = None, each.support or support  # an old one grows at the end
        with _dropout(self.model, defaults.CONVOLUTION_DROPOUT):
            trainer.run(rate, reserve, self.checkpoints, speaks)
        processes.align(trainer.optimiser.parameters)
        if isinstance(trainer.loss, ModalLoss) and self.origin is None and not options.equations:
            solve_head(trainer.loss, trainer)
        if self.mirrored is not None and self.mirrored.symmetries is None:
            spectral.find_symmetries(self.mirrored, trainer.validation_loss)
        for each, support in zip(learners, learned, strict=True):
            each.support = support if trainer.rehearsal else Support(support.regions[-1:])
        old_loss = record_accuracy(trainer, is_squared=options.loss is None)
        model = finish(self.model, self.data, self.split, self.held, options, old_loss)
        settings = self._settings() | {
            "learning_rate": rate,
            "choice": choice,
            "inputs": readings or None,
            "outputs": self.outputs.notes or None,
            "parameters": sum(p.numel() for p in model.parameters() if p.requires_grad),
            "device": str(self.device),
            "threads": torch.get_num_threads(),
            "batch": asdict(trainer.train.shape),
        }
        is_useful = check_skill(model, self.data, self.split, trainer.at.step)
        return model, History(settings, self.split, trainer.records, is_useful)

    def lead_in(self, progress: Progress, outputs: Choice) -> tuple[float, int]:
        """Make the first steps of the run. Return its loss on validation, and their number.

        A rival gets as many, which the budget pays for. So that the two do not hold the data twice,
        they draw from a part of it.
        """
        samples, self.outputs = self.samples, copy.deepcopy(outputs)
        self.samples = random_part(samples, self._few_samples())
        self.budget.spent_steps = outputs.steps
        self.trainer = trainer = self._trainer(len(samples))
        with _dropout(self.model, defaults.CONVOLUTION_DROPOUT):
            loss = trainer.lead_in(self.recipe.learning_rate, progress)
        self.samples = samples
        self.budget.spent_steps += trainer.at.step
        return max(0.0, loss) if math.isfinite(loss) else math.inf, trainer.at.step

    def _few_samples(self) -> int:
        return max(SUBSET_SAMPLES, SUBSET_VALUES // self.data.sample_values)

    def choose_outputs(self) -> Choice:
        if saved := self.checkpoints.saved:  # its scaling comes with the weights
            return Choice(**saved.get("outputs", {}))
        kinds = self.kinds
        if self.options.bounds is not None and self.origin is None:  # Def. 2.4 has no other
            kinds = ["linear" if kind == "auto" else kind for kind in kinds]
        given = self.model, self.data, self.split, [e.data for e in self.options.equations]
        return self.processes.lead(lambda: choose_outputs(*given, kinds, self.budget, self._trial))

    def _trial(self, scaling: Scaling, steps: int, seconds: float) -> Surrogate | None:
        """This run in small, in one process. It leaves no trace in the real one."""
        run = copy.copy(self)
        run.model, run.outputs = copy.deepcopy(self.model), Choice(scaling)
        run.budget, run.processes, run.samples = Budget(None, steps), Processes(), self.split.train
        run.checkpoints = Checkpoints(None, False, run.processes)
        run.options = replace(self.options, density=None, callback=lambda _, r: r.seconds > seconds)
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            trainer = run._trainer(len(run.samples))
            try:
                trainer.run(self.recipe.learning_rate, 0.0, run.checkpoints, speaks=False)
            except DivergenceError:
                return None
        if trainer.at.share < 1:
            raise TimeoutError
        return run.model

    def _batches(self, loss: RelativeLoss | EvenLoss | None) -> Batches | StreamedBatches:
        seed, units = (
            self.options.seed + (self.processes.rank << 32),
            None if loss is None else loss.units,
        )
        shape = self.recipe.batch
        if isinstance(loss, ModalLoss):
            return loss.batches(self.data, self.samples, shape, seed)
        return start.training_batches(self.model, self.data, self.samples, shape, seed, units)

    def _trainer(self, own_samples: int) -> Trainer:
        model, data, split, processes = self.model, self.data, self.split, self.processes
        options, recipe = self.options, self.recipe
        constraints = Constraints(model, options.bounds, options.density)
        seed = options.seed + (processes.rank << 32)
        unlabelled, learners = [each.data for each in options.equations], knowledge.learners(model)
        new = [each for each in learners if each.scaling is None]
        if self.origin is not None and not options.forget:
            guess_records(model, data, split.train)
        knowledge.take_from_data(model, data, split.train, unlabelled)
        share_outputs(self.outputs.scaling, new)
        exact.place_outputs(new, data, split.train)
        old = self._old_samples()
        if saved := self.checkpoints.saved:  # its scaling is the one that the batches need
            knowledge.take_from_checkpoint(model, saved["model"])
        model.to(self.device).zero_grad()
        for each in () if saved else learners:
            if isinstance(each, ModalMNO):
                basis.prepare(each, data, split.train, each in new, processes)
        drawn = self._unlabelled_samples()
        terms = list(zip(options.equations, drawn, strict=True))
        physics = PhysicsLoss(model, terms, seed) if terms else None

        loss = choose_loss(options.loss, model, is_alone=not terms and self.origin is None)
        checked = data, split.validation, recipe.validation_batch, options.seed
        if self.on_coefficients:
            loss = ModalLoss(model)
            validation = loss.validation_batches(*checked)
        else:
            units = None if loss is None else loss.units
            validation = start.validation_batches(model, *checked, units)
        train = self._batches(loss)
        if loss is not None:
            loss.calibrate((train.draw() for _ in range(UNIT_BATCHES)), validation.sweep())
            (loss.training_unit,) = processes.mean(loss.training_unit)
        if saved:  # other threads or processors would find other bases
            named = saved["subspaces"]
        else:
            others = [*unlabelled, *([old.data] if old else [])]
            named = processes.lead(lambda: start.find_subspaces(model, data, split.train, others))
            if terms and self.is_ours and isinstance(inside(model), OperatorModel):
                named = named | start.damp_fast_features(model)
        self.checkpoints.header["subspaces"] = named
        subspaces: dict[Tensor, Tensor] = {
            model.get_parameter(name): basis.to(self.device).contiguous()
            for name, basis in named.items()
        }
        if self.is_ours:
            start.start_inside_subspaces(subspaces)
        if isinstance(loss, ModalLoss):
            loss.span = F.normalize(subspaces[loss.model.weights()[0]], dim=0)
        for learner in new:
            if isinstance(learner, ModalMNO) and not saved:
                basis.start_weights(learner, subspaces[learner.weights()[0]])
            if isinstance(learner, OperatorModel) and learner.clip is not None:
                start.start_inside_clip(learner, train)
            if isinstance(learner, SpectralMNO):
                learner.follow_scaling()
        for learner in learners:
            if isinstance(learner, SpectralMNO):
                learner.follow_points(is_new=learner in new)
        if processes.rank:
            torch.default_generator.manual_seed(seed + processes.rank)  # it reads only the low bits
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index].manual_seed(seed)
        optimiser = Soap(
            [parameter for parameter in model.parameters() if parameter.requires_grad],
            subspaces=subspaces,
            stacked=spectral.stacked_parameters(model),
            betas=recipe.betas,
            weight_decay=recipe.weight_decay,
            bases_every=recipe.bases_every,
        )
        weight = processes.size * own_samples / len(split.train)
        rehearsal = None if old is None else Rehearsal(model, old, seed + 1)
        objective = Objective(model, loss, physics, weight, rehearsal)
        return Trainer(
            *(objective, optimiser, constraints, train, validation, self.budget, processes),
            options.callback,
            lambda record: recipe.decay(record, max(1, len(split.train) // processes.size)),
        )

    def _remember(self, learners: list[Surrogate]) -> None:
        sources = [(self.data, torch.cat([self.split.train, self.split.validation]))]
        sources += zip(
            (e.data for e in self.options.equations), self._unlabelled_samples(), strict=True
        )
        for learner in learners:
            seen.remember(learner, sources, new_tasks=self.split.held_out != "inputs")

    def _supports(self, learners: list[Surrogate]) -> list[Support]:
        """From the labelled data alone: a residual may hold for a wrong solution too."""
        held = torch.cat([self.split.validation, *([] if self.held is None else [self.held])])
        return supports(learners, self.data, labelled_samples(self.data, self.split.train, held))

    def _old_samples(self) -> OldSamples | None:
        """What an adapted model rehearses. A resumed run asks the weights that it started from."""
        model, saved = self.model, self.checkpoints.saved
        if self.origin is None or self.options.forget or (saved and "teacher" not in saved):
            return None
        if saved:
            knowledge.take_from_checkpoint(model, saved["teacher"])
        self.checkpoints.header["teacher"] = {k: v.clone() for k, v in model.state_dict().items()}
        return old_samples(model, self.data, self.split.train)

    def _unlabelled_samples(self) -> list[Tensor]:
        """For each equation, those that are not held out: a residual teaches them as labels do."""
        name = "u" if self.split.held_out == "inputs" else "alpha"
        held = [(name, (self.data, self.split.validation))]
        if self.held is not None:
            held.append((seen.unit_of(self.model), (self.data, self.held)))
        return [seen.outside(self.model, each.data, held) for each in self.options.equations]

    def _settings(self) -> dict[str, Any]:
        """All that a resumed run must share with its checkpoint, beside the data."""
        model, options = self.model, self.options
        return {
            "model": type(inside(model)).__name__,
            "architecture": self.architecture,
            "dtype": str(model._like().dtype).removeprefix("torch."),
            "frozen": [n for n, p in model.named_parameters() if not p.requires_grad] or None,
            "start": self.origin,
            "seconds": self.budget.seconds,
            "steps": self.budget.steps,
            "seed": int(options.seed),
            "learning_rate": float(self.recipe.learning_rate),
            "weight_decay": self.recipe.weight_decay,
            "betas": self.recipe.betas,
            "bounds": None if options.bounds is None else repr(options.bounds),
            "density": options.density and float(options.density),
            "loss": options.loss and _name(options.loss),
            "output_scale": None if set(self.kinds) == {"auto"} else self.kinds,
            "forget": options.forget or None,
            "physics": [each.description() for each in options.equations] or None,
            "coverage": options.coverage and float(options.coverage),
            "dropped": self.data.dropped.tolist() or None,
            "streamed": needs_streaming(self.data, self.split.train),
            "processes": self.processes.size,
        }


def _name(function: object) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _split(data: Dataset, model: str | Surrogate, options: Options) -> tuple[Split, Tensor | None]:
    """The split, and the samples that are set aside for the bands."""
    split = split_data(data, options.seed)
    if options.coverage is None:
        return split, None
    split, held = reserve(data, split, options.coverage, options.seed)
    if isinstance(model, Surrogate):
        seen.refuse_seen(model, data, held)
    return split, held


def _origin(model: str | Surrogate, saved: State | None) -> str | None:
    """The fingerprint of the fitted model that the run starts from, if it does."""
    if isinstance(model, str) or model.scaling is None:
        return None
    weights, left = model.state_dict(), saved["best"] if saved else {}
    same = weights.keys() == left.keys() and all(left[k].equal(weights[k].cpu()) for k in left)
    # An interrupted call leaves its model with the best weights, and may be repeated on it.
    return saved["settings"]["start"] if saved and same else fingerprint(model)


@contextmanager
def _dropout(model: Surrogate, share: float) -> Iterator[None]:
    """Dropout in the convolutional branches that have none, for the length of the block."""
    branches = [m for m in model.modules() if isinstance(m, ConvBranch) and not m.dropout]
    for branch in branches:
        branch.dropout = share
    try:
        yield
    finally:
        for branch in branches:
            branch.dropout = 0.0
