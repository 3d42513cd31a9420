"""Starts or resumes a run in its folder, and hands it to the `Trainer`."""

import contextlib
import functools
import logging
import os
import signal
from collections.abc import Iterator
from typing import Any

import jax

from attnlab.attention import selection
from attnlab.attention.devices import current_device
from attnlab.data.corpus import Corpus, Pairs
from attnlab.data.loading import corpora_of
from attnlab.sharding import hosts
from attnlab.sharding.mesh import make_mesh
from attnlab.storage import checkpoints
from attnlab.storage.runs import Run, StartRecord
from attnlab.training.compiling import advice_on_memory
from attnlab.training.display import Display
from attnlab.training.experiment import Experiment
from attnlab.training.metrics_writer import MetricsWriter
from attnlab.training.plan import Plan
from attnlab.training.signals import Stopped, stop_requests
from attnlab.training.start import RecordedBase, report_changes, warn_if_trained_further
from attnlab.training.trainer import Trainer

logger = logging.getLogger(__name__)

PROFILED_STEPS = 5


def train(experiment: Experiment, workdir: str | os.PathLike, config: str | None = None, profile: bool = False) -> None:
    """Trains in `workdir`, from its newest checkpoint if it has one. `config` is saved there as config.gin.

    With `profile`, a few steps after the first are traced.
    """
    training, device = experiment.training.anchored(), current_device()
    mesh = make_mesh(training.mesh, experiment.work)
    selection.require_device(experiment.model.backend, device)
    run = Run.at(workdir, training.checkpoint_folder)
    planned_at = run.latest_step()
    plan = Plan.of(experiment, run).require_same_run(run)
    with run.locked() if hosts.is_leader() else contextlib.nullcontext(), advice_on_memory():
        if not planned_at or run.latest_step() != planned_at:  # another process may have trained here meanwhile
            plan = plan.require_same_run(run)
        if isinstance(plan.start, RecordedBase):
            warn_if_trained_further(plan.start.record)
            _record_a_moved_base(run, plan.start.record, config)
        if (step := _starting_step(run, training.steps)) >= training.steps:
            logger.info("%s has reached step %d. Raise STEPS to go on.", run.folder, step)
            return
        size, dtype = f"{plan.parameters:,}", plan.experiment.model.dtype
        logger.info("%s parameters on %d x %s, in %s.", size, mesh.size, device.name, dtype)
        if plan.start and not step:
            report_changes(plan.start, plan.experiment.model)
        for use, text in zip(("Training", "Validation"), plan.splits, strict=True):
            if text is not None:
                logger.info("%s text: %s.", use, _name_and_size(text))
        logger.info("%s %s.", f"Resuming from step {step} in" if step else "Training in", run.folder)
        recorded = (run.begun() or {}).get("backends", {})  # for each device, the order of backends for each call
        choosing = selection.policy(hosts_agree=True, preferred=recorded.get(device.name, {}))
        with jax.set_mesh(mesh), Display(step, training.steps) as display, choosing as policy:
            trainer = Trainer(plan, mesh, run, step)
            logger.info("Attention runs on %s.", "; and on ".join(map(str, trainer.compiled.backends)) or "your layers")
            manifest = plan.manifest() | _history(run, trainer.step, training.steps)
            manifest["start"] = trainer.start_record
            manifest["backends"] = recorded | ({device.name: policy.record()} if policy.record() else {})
            hosts.wait_for_all("every host has read the folder")
            if hosts.is_leader():
                run.write(manifest, config, plan.tokenizer)
                checkpoints.set_aside(run.checkpoints, after=trainer.step)
            hosts.wait_for_all("the folder is ready")
            if trainer.start_record and plan.experiment.model.lora:
                run.keep_base(trainer.start_record, trainer.state.frozen)
            saver = checkpoints.Saver(run.checkpoints, training.keep_checkpoints, manifest["protected_steps"])
            with stop_requests() as stops, saver, MetricsWriter(run, trainer.step, config) as records:
                advance = functools.partial(trainer.run, records, saver, display, stops)
                if profile:
                    advance(until=min(trainer.step + 2, training.steps - 1))
                    with _traced(run) if hosts.is_leader() else contextlib.nullcontext():
                        advance(until=trainer.step + PROFILED_STEPS)
                advance(until=training.steps)
        if stops or trainer.stopped:
            raise Stopped(trainer.step, stops[0] if stops else signal.SIGTERM)


def _name_and_size(text: Corpus | Pairs) -> str:
    sides = corpora_of(text)
    documents = len(sides[0].offsets) - 1
    tokens = sum(int(side.offsets[-1]) - documents for side in sides)
    unit = ("pair" if isinstance(text, Pairs) else "document") + "s" * (documents != 1)
    return f"{sides[0].name}, with {tokens:,} tokens in {documents:,} {unit}"


def _history(run: Run, step: int, steps: int) -> dict[str, Any]:
    """For model.json: each value that STEPS has had, and the steps whose checkpoints are never pruned.

    A run of format 1 recorded neither, so its migrated manifest has None for both.
    """
    if not step or (begun := run.begun()) is None:
        return {"schedule_steps": [steps], "protected_steps": []}
    schedules = begun["schedule_steps"]
    if begun["training"]["steps"] != steps:
        schedules = [*(schedules or [begun["training"]["steps"]]), steps]
    protected = run.saved_steps() if begun["protected_steps"] is None else begun["protected_steps"]
    return {"schedule_steps": schedules, "protected_steps": protected}


def _record_a_moved_base(run: Run, record: StartRecord, config: str | None) -> None:
    """Writes the base's new path to model.json, even in a finished run, since a LoRA run finds its base there."""
    manifest = run.begun() or {}
    if hosts.is_leader() and run.manifest_file.exists() and manifest["start"]["name"] != record["name"]:
        training = manifest["training"] | {"start_from": record["name"]}
        run.write_manifest(manifest | {"start": record, "training": training}, config)
    hosts.wait_for_all("the base is recorded")


def _starting_step(run: Run, steps: int) -> int:
    """A run counts as finished only if its last weights can be read."""
    if (latest := run.latest_step() or 0) < steps or not run.manifest_file.exists():
        return latest
    (finished := Run(run.folder)).weights()
    return finished.revision()


@contextlib.contextmanager
def _traced(run: Run) -> Iterator[None]:
    with jax.profiler.trace(run.profile, create_perfetto_trace=True):
        yield
    logger.info("Open %s at ui.perfetto.dev.", max(run.profile.rglob("perfetto_trace.json.gz")))
