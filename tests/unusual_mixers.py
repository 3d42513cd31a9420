"""Token mixers that lack an attention map, or have several. Their queries are zero, so their weights are uniform."""

import jax.numpy as jnp

import attnlab

LOGIT = -3.0  # every logit of TwoBranches


class Recurrent(attnlab.Mixer):
    """Adds the previous token of the same document. It has no statistics, and logs each token's position."""

    def __init__(self, config, *, rngs):
        pass

    def __call__(self, x, context):
        positions = jnp.broadcast_to(context.positions, x.shape[:2])
        previous = jnp.where(positions[..., None] > 0, jnp.roll(x, 1, axis=1), 0)
        return x + previous, attnlab.Aux(metrics={"position": positions})


class TwoBranches(attnlab.Attention):
    """All heads attend to a window of 2, and the first also attends to the whole document and a sink logit."""

    def mix(self, q, k, v, context):
        options = {"score_mod": lambda score, *_: score + LOGIT}
        near, local = self.attend(0 * q, k, v, attnlab.Window(2), context, **options)
        options["sink_logits"] = jnp.array([LOGIT])  # it takes as much weight as one key
        far, whole = self.attend(0 * q[:, :, :1], k[:, :, :1], v[:, :, :1], attnlab.Causal(), context, **options)
        return near + far, attnlab.Aux({"local": local, "whole": whole})


class WithoutMap(attnlab.Attention):
    """Calls `attnlab.attend` itself, so no probe sees its weights."""

    def mix(self, q, k, v, context):
        return attnlab.attend(0 * q, k, v, attnlab.Window(4), segment_ids=context.segment_ids, return_stats=True)


HYBRID = {"attention": (Recurrent, TwoBranches, WithoutMap), "layers": 3}
