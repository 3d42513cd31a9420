"""What marks a class as one that a gin file or a run folder may name."""


class Plugin:
    """The base of every seam that is not a pattern or a Flax module, such as a RoPE scaling or a loss term.

    A run folder is data, so reading it may construct only classes that were written to be constructed from settings.
    """
