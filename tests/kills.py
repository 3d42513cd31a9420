"""Kills training at random moments, and checks that each run ends as one that was never interrupted.

python tests/kills.py [--kills=50] [--seed=0]
"""

import argparse
import collections
import json
import logging
import os
import random
import shutil
import signal
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
from runs import ROOT, TINY, events, losses, metrics, sets, start

import attnlab

STEPS, KILLS_A_RUN = 400, 5
BINDINGS = sets(f"STEPS={STEPS}", "CHECKPOINT_EVERY=20", "Model.dropout=0.1", "Training.validate_every=100")


class Trial:
    """A run folder, and a token cache that starts empty."""

    def __init__(self, scratch, name):
        self.scratch, self.folder, self.tokens = scratch, scratch / name, scratch / "cache" / "tokens"
        shutil.rmtree(self.tokens, ignore_errors=True)

    def start(self):
        flags = [f"--config={self.scratch / 'tiny.gin'}", f"--data={self.scratch / 'text.jsonl'}", *BINDINGS]
        environment = os.environ | {"ATTNLAB_CACHE": str(self.tokens.parent), "JAX_PLATFORMS": "cpu"}
        return start(ROOT / "train.py", *flags, f"--workdir={self.folder}", env=environment)

    def finish(self):
        process = self.start()
        message = process.communicate()[1]
        assert process.returncode == 0 and "Warning" not in message, message

    def doing(self, since):
        """Told from what a process that started at `since` has left."""

        def fresh(folder, pattern):
            try:
                return any(path.stat().st_mtime >= since for path in folder.glob(pattern))
            except FileNotFoundError:  # renamed just now
                return False

        if fresh(self.tokens, "*.partial"):
            return "tokenising"
        if fresh(self.folder, "checkpoints/*tmp*"):
            return "saving"
        return "training" if fresh(self.folder, "metrics.jsonl") else "starting"

    def kill(self, after, delay):
        """`delay` seconds after it begins doing `after`. Gives what it was doing then, or None if it had finished."""
        since, process = time.time(), self.start()
        while process.poll() is None and self.doing(since) != after:
            time.sleep(0.002)
        time.sleep(delay)
        process.kill()
        message = process.communicate()[1]
        assert process.returncode in (0, -signal.SIGKILL) and "Warning" not in message, message
        return self.doing(since) if process.returncode else None

    def require_same_as(self, whole):
        assert losses(self.folder) == losses(whole.folder) and len(metrics(self.folder)) == STEPS
        assert [event.step for event in events(self.folder).Tensors("train/loss")] == list(range(1, STEPS + 1))
        weights = (jax.tree.leaves(attnlab.load(each.folder)[0]) for each in (self, whole))
        jax.tree.map(np.testing.assert_array_equal, *weights)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.getLogger("tensorboard").setLevel(logging.ERROR)  # it warns of each resume
    rng, kills = random.Random(options.seed), collections.Counter()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        (scratch / "tiny.gin").write_text(TINY)
        texts = (" ".join(rng.choices(["ant", "bee", "cat", "dog"], k=12)) for _ in range(200_000))
        (scratch / "text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        (whole := Trial(scratch, "whole")).finish()
        while kills.total() < options.kills:
            trial = Trial(scratch, f"after-{kills.total()}")
            moments = [
                ("tokenising", 0.5),
                *rng.choices([("starting", 6), ("training", 1), ("saving", 0.1)], k=KILLS_A_RUN - 1),
            ]
            for after, longest in moments[: options.kills - kills.total()]:
                if (doing := trial.kill(after, rng.uniform(0, longest))) is None:
                    break
                kills[doing] += 1
            trial.finish()
            trial.require_same_as(whole)
            print(f"{kills.total()} kills survived: {dict(kills)}", flush=True)


if __name__ == "__main__":
    main()
