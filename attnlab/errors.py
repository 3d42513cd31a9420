"""The one error that users are meant to see."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A mistake in a config, a flag, a file or an argument. The command line prints it without a traceback."""


def is_out_of_memory(error: BaseException) -> bool:
    """JAX has no class for it."""
    return isinstance(error, MemoryError) or any(word in str(error) for word in ("RESOURCE_EXHAUSTED", "Out of memory"))


def suggest(name: str, choices: Iterable[str], or_list: bool = True) -> str:
    """A sentence that offers the nearest of `choices`, or lists them when none is near."""
    by_lower = {choice.lower(): choice for choice in sorted(choices)}
    if nearest := difflib.get_close_matches(name.lower(), by_lower, n=1):
        return f"Did you mean {by_lower[nearest[0]]}?"
    return f"Choose from: {', '.join(by_lower.values())}." if by_lower and or_list else ""


def require_at_least(minimum: float, owner: object, *fields: str) -> None:
    """Checks the named fields of a description. None means "unset" and passes."""
    for field in fields:
        value = getattr(owner, field)
        if value is not None and not value >= minimum:
            raise InputError(f"{type(owner).__name__}.{field} must be at least {minimum}, not {value}.")
