"""Which of a sweep's runs may share a table.

Arms differ in what the sweep's grid says, and must not differ in anything else. So each run has conditions: named
facts that its config does not show. Two runs are comparable if they agree on each condition that both have.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from attnlab.evaluation.provenance import Record
from attnlab.storage import user_code
from attnlab.storage.runs import Run
from attnlab.training.experiment import Experiment
from attnlab.training.metrics_writer import read_metrics

type Conditions = dict[str, Any]
type KeptSettings = dict[str, dict[str, Any]]  # by the part of an experiment, and the setting's name


def kept_settings(experiments: Sequence[Experiment], runs: Sequence[Run]) -> KeptSettings:
    """The "auto" settings for which a run that has begun keeps another value than a new run would take."""
    kept: KeptSettings = {}
    for experiment, run in zip(experiments, runs, strict=True):
        new = experiment.continuing(None)
        continued = experiment.continuing(run.begun())
        for part, description in vars(continued).items():
            for name, value in vars(description).items():
                if isinstance(value, str) and value != getattr(getattr(new, part), name):
                    kept.setdefault(part, {}).setdefault(name, value)
    return kept


def following(experiment: Experiment, kept: KeptSettings) -> Experiment:
    """The experiment with the kept value of each setting that it leaves "auto", so that it compares with older runs."""
    for part, values in kept.items():
        description = getattr(experiment, part)
        left_open = {name: value for name, value in values.items() if getattr(description, name) == "auto"}
        experiment = dataclasses.replace(experiment, **{part: dataclasses.replace(description, **left_open)})
    return experiment


def training_record(run: Run, experiment: Experiment) -> Record:
    """How a run that has begun is trained, once it has reached the experiment's last step."""
    manifest = run.manifest()
    base = manifest["start"]
    return {
        "steps": experiment.training.steps,
        "batch_size": experiment.training.batch_size,
        "dtype": manifest["model"]["dtype"],
        "base": base and {name: base[name] for name in ("name", "revision", "fingerprint")},
        "earlier_schedules": earlier_schedules(run, experiment),
    }


def earlier_schedules(run: Run, experiment: Experiment) -> list[Record]:
    """Each earlier value of STEPS that changed the run's learning rates, and the last logged step that it changed.

    The logged rates decide. So a run that went on under a constant rate has none, and a run that did not record its
    earlier STEPS has None for that value.
    """
    optimizer = experiment.optimizer
    history = run.manifest()["schedule_steps"]  # every STEPS that the run has had, in order
    if history == [experiment.training.steps]:
        return []
    candidates = list(history or [])
    if candidates and candidates[-1] == experiment.training.steps:
        candidates.pop()

    saved_step = run.latest_step() or experiment.training.steps
    lines = [line for line in read_metrics(run) if line["step"] <= saved_step]  # any later ones will be trained again
    if any("learning_rate" not in line for line in lines):
        # A user's optimiser may log no rate. Then nothing shows that an earlier STEPS made no difference.
        return [{"steps": each, "until_step": min(each, saved_step)} for each in candidates]
    steps = np.array([line["step"] for line in lines], int)
    rates = np.array([line["learning_rate"] for line in lines])

    # Go back through the schedules, from the present one, until every logged rate is explained by one of them.
    total: int | None = experiment.training.steps
    found: list[Record] = []
    unexplained = np.ones(len(steps), bool)
    while total is not None:
        expected = np.asarray(jax.vmap(optimizer.schedule(total))(jnp.asarray(steps - 1)))
        unexplained &= ~np.isclose(rates, expected, rtol=1e-4, atol=1e-6 * optimizer.learning_rate)
        if not unexplained.any():
            break
        total = candidates.pop() if candidates else None
        found.insert(0, {"steps": total, "until_step": int(steps[unexplained].max())})
    return found


def training_conditions(experiment: Experiment, training: Record) -> Conditions:
    """The conditions that are known before a run is scored. `training` is its `training_record`."""
    conditions = {"the learning-rate schedule": training["earlier_schedules"]}
    if training["base"]:
        conditions[f"the weights of {experiment.training.start_from}"] = training["base"]["fingerprint"]
    if experiment.model.dtype == "auto" and training["dtype"] != "auto":
        conditions["Model.dtype"] = training["dtype"]
    return conditions


def result_conditions(experiment: Experiment, result: Record) -> Conditions:
    """All conditions of a run that has been scored."""
    conditions = {
        **training_conditions(experiment, result["training"]),
        "the text": result["text"]["fingerprint"],
        "the targets": (result["tokens"], result["heads"]["tokens"]),
    }
    for name, kind in experiment.users_classes().items():
        files = " and ".join(code.file for code in user_code.code_of(kind).values())
        conditions[f"the code of {name} in {files}"] = result["computed_from"]["sources"][name]
    if counts := {each["tokens"] for each in result["extrapolation"] if "tokens" in each}:
        conditions["the targets of the longer contexts"] = counts
    # Where SEQ_LEN is an axis, so is the context.
    conditions[f"the real context at SEQ_LEN={result['seq_len']}"] = result["real_context"]
    return conditions


def comparable_groups(runs: Sequence[Conditions]) -> list[list[int]]:
    """The runs' indices, in groups whose members are all comparable."""
    groups: list[tuple[Conditions, list[int]]] = []  # all that a group's members have fixed, and the members
    for index, conditions in enumerate(runs):
        for shared, members in groups:
            if not disagreements([shared, conditions]):
                shared |= conditions
                members.append(index)
                break
        else:
            groups.append((dict(conditions), [index]))
    return [members for _, members in groups]


def disagreements(runs: Sequence[Conditions]) -> list[str]:
    """The names of the conditions on which any two runs differ."""
    first_values: Conditions = {}
    names = []
    for conditions in runs:
        for name, value in conditions.items():
            first_value = first_values.setdefault(name, value)
            if value != first_value and name not in names:
                names.append(name)
    return names
