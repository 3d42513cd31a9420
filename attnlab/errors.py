"""The one error that users are meant to see, and the wording of failures."""

import difflib
import re
from collections.abc import Iterable

# A Python traceback: its frames are indented, and the exception follows. A message may start on the next line.
_TRACEBACK = r"Traceback \(most recent call last\):\n(?:[ \t].*\n|\n)*(\S+:[ \t]*\n\s*\S.*|\S.*)"
_IGNORED_TRACEBACK = re.compile(rf"^Exception ignored .*\n{_TRACEBACK}", re.MULTILINE)
_CAUSES = re.compile(
    "|".join(
        [
            rf"^{_TRACEBACK}",
            r"^F\d{4} [^\]\n]*\] (.+)",  # a failed check in XLA, which a native stack trace follows
            r"^(LLVM ERROR: .+|Error(?: on host \d+)?: .+)",
            r"^(?:\[.*\] |slurmstepd.*: )error: (.*(?:oom.kill|CANCELLED).*)",  # Slurm ended the job
        ]
    ),
    re.MULTILINE,
)


class InputError(ValueError):
    """A mistake in a config, a flag, a file or an argument. The command line prints it without a traceback."""


def is_out_of_memory(error: BaseException) -> bool:
    """JAX has no class for it."""
    return isinstance(error, MemoryError) or any(word in str(error) for word in ("RESOURCE_EXHAUSTED", "Out of memory"))


def last_error(stderr: str) -> str:
    """The one line of a child process's standard error that says why it failed. Empty if it wrote nothing.

    That is rarely the last line: JAX adds a note on the frames that it removed, and libraries log as they shut down.
    """
    stderr = _IGNORED_TRACEBACK.sub("", stderr)
    if causes := list(_CAUSES.finditer(stderr)):
        cause = next(group for group in causes[-1].groups() if group)
        return " ".join(cause.split())
    return stderr.strip().rpartition("\n")[2].strip()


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
