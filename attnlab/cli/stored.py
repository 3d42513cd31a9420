"""Opens a stored model for the commands that read one."""

import argparse

from attnlab.attention.devices import current_device
from attnlab.attention.selection import require_device
from attnlab.cli.config import Config
from attnlab.cli.flags import flag_statements
from attnlab.models.config import Model
from attnlab.storage.runs import open_model
from attnlab.storage.stored import StoredModel


def open_stored(options: argparse.Namespace) -> tuple[StoredModel, Model, Config]:
    """The model that --model names, its description as --set changes it, and the config that the flags make.

    The caller reads its own settings from that config, and then calls `require_flags_read` on it.
    """
    config = Config(flag_statements(options))
    stored = open_model(options.model)
    model = config.override(stored.model_config())
    require_device(model.backend, current_device())
    return stored, model, config
