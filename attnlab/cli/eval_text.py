"""Which text `attnlab eval` scores. It is never the run's training text, unless --data names that."""

import copy
import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

from attnlab.cli.config import Config
from attnlab.cli.gin_files import Binding
from attnlab.data.corpus import Corpus, Pairs
from attnlab.data.loading import Objective, Text, load_splits, load_whole
from attnlab.data.sources import Data, Source
from attnlab.data.tokenizers import Tokenizer
from attnlab.errors import InputError
from attnlab.models.config import Model
from attnlab.storage.descriptions import rebuild
from attnlab.storage.runs import Run
from attnlab.storage.stored import StoredModel

# The settings of Data that name a validation text, that describe one particular source, and that hold text out.
_VALIDATION_SETTINGS = ("validation_source", "validation_split")
_SOURCE_SETTINGS = ("split", "format", "quoted", *_VALIDATION_SETTINGS)
_HOLDOUT_SETTINGS = ("validation_share", "splitting")
_HOW_TO_NAME_A_TEXT = "Name the text to score with --data, Data.validation_source or Data.validation_split."


class TextChoice(NamedTuple):
    """The text to score: all of `data.source` if `is_whole`, and otherwise the text that `data` holds out."""

    data: Data
    is_whole: bool

    def references(self) -> Data | None:
        """Where the scored text can be read again as it was written. None if it was split off the training text."""
        return self.data if self.is_whole else self.data.validation()


def choose_text(stored: StoredModel, config: Config, has_data_flag: bool) -> TextChoice:
    """Decides from the flags which text to score. It reads none, so a flag that cannot apply is refused at once."""
    trained_on = _trained_on(stored)
    data = config.override(trained_on)
    flags = {each.parameter: each for each in config.statements if each.from_flag and each.name == "Data"}
    if data.tokenizer != trained_on.tokenizer:
        raise InputError("A trained model keeps its tokenizer: Data.tokenizer cannot be set here.")
    if has_data_flag:  # the run's own splits and format say nothing about another source
        unset: dict[str, Any] = {name: None for name in _SOURCE_SETTINGS if name not in flags}
        data = dataclasses.replace(data, **unset)

    naming = [flags[name] for name in _VALIDATION_SETTINGS if name in flags and getattr(data, name) is not None]
    if naming or has_data_flag:  # a named text is read in the same way for every model, however old its run
        data = dataclasses.replace(data, splitting="auto")
    if naming:
        if (validation := data.validation()) is None:
            raise InputError(f"{naming[0].origin}: the data has no such split. {_HOW_TO_NAME_A_TEXT}")
        if has_data_flag and data.validation_source is not None:
            raise InputError("Both --data and Data.validation_source name a text to score. Give one of them.")
        return _whole(validation, flags)
    if has_data_flag or ("source" in flags and not isinstance(stored, Run)):
        return _whole(data, flags)
    if flags and isinstance(stored, Run) and stored.manifest()["objective"]["task"] is not None:
        origin = next(iter(flags.values())).origin
        raise InputError(f"{origin}: the run was trained on a task, which reads no text. {_HOW_TO_NAME_A_TEXT}")
    return TextChoice(data, is_whole=False)


def load_text(
    choice: TextChoice, stored: StoredModel, objective: Objective, model: Model, tokenizer: Tokenizer
) -> Text:
    """Loads the chosen text. A run's validation text is refused if the data is no longer what the run split."""
    if choice.is_whole:
        text = load_whole(choice.data, model, tokenizer)
        is_trained_on = _overlaps_training_source(choice.data, stored, paired=isinstance(text, Pairs))
        return _marked_as_trained_on(text) if is_trained_on else text
    splits = load_splits(choice.data, objective, model, tokenizer)
    if isinstance(stored, Run) and splits.fingerprint != stored.manifest()["data_fingerprint"]:
        trained_on = vars(_trained_on(stored))
        if changed := [f"Data.{name}" for name, value in vars(choice.data).items() if value != trained_on[name]]:
            cause = f"With that {' and '.join(changed)}, this is not the run's data"
        else:
            cause = "The run's data has changed"
        raise InputError(f"{cause}, so its validation text is not known. {_HOW_TO_NAME_A_TEXT}")
    return splits.validation


def _trained_on(stored: StoredModel) -> Data:
    """The data of a run. For a pretrained model, the default data with its tokenizer."""
    return rebuild(stored.manifest()["data"]) if isinstance(stored, Run) else Data(tokenizer=stored.tokenizer_name())


def _whole(data: Data, flags: dict[str, Binding]) -> TextChoice:
    if unused := [flags[name] for name in _HOLDOUT_SETTINGS if name in flags]:
        raise InputError(f"{unused[0].origin}: the text that you name is scored whole, so nothing is held out of it.")
    return TextChoice(data, is_whole=True)


def _overlaps_training_source(data: Data, stored: StoredModel, paired: bool) -> bool:
    """Whether `data` shares a file or a Hub split with the run's training text, which may be too large to read."""
    if not isinstance(stored, Run) or stored.manifest()["objective"]["task"] is not None:
        return False
    trained_on = _trained_on(stored)
    try:
        training = Source(trained_on, paired)
        if (validation := trained_on.validation()) and not trained_on.as_format_1:
            training.leave_out(Source(validation, paired, held_out=True).files)
    except InputError:  # the training text is not on this machine
        return False
    scored = Source(data.anchored(), paired, held_out=True)
    return not _resolved_parts(scored).isdisjoint(_resolved_parts(training))


def _resolved_parts(source: Source) -> set[Any]:
    return {part.resolve() if isinstance(part, Path) else part for part in source.parts}


def _marked_as_trained_on(text: Corpus | Pairs) -> Corpus | Pairs:
    if isinstance(text, Pairs):
        return Pairs(_marked_as_trained_on(text.source), _marked_as_trained_on(text.target))  # type: ignore[arg-type]
    marked = copy.copy(text)
    marked.name = f"{text.name}, which overlaps the run's training source"
    return marked
