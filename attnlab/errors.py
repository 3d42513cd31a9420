"""The one error that users are meant to see, and helpers that word a failure for them."""

import difflib
import os
import re
from collections.abc import Iterable

# A Python traceback has indented frames, and then the exception, whose message may start on the next line.
_TRACEBACK = r"Traceback \(most recent call last\):\n(?:[ \t].*\n|\n)*(\S+:[ \t]*\n\s*\S.*|\S.*)"
_IGNORED_TRACEBACK = re.compile(rf"^Exception ignored .*\n{_TRACEBACK}", re.MULTILINE)

# The ways in which a process reports why it failed. Each has one group, which captures the reason.
_FAILURE = re.compile(
    "|".join(
        [
            rf"^{_TRACEBACK}",
            r"^F\d{4} [^\]\n]*\] (.+)",  # A check failed in XLA. A native stack trace follows this line.
            r"^(LLVM ERROR: .+|Error(?: on host \d+)?: .+)",  # LLVM gave up, or attnlab printed an InputError.
            r"^(?:\[.*\] |slurmstepd.*: )error: (.*(?:oom.kill|CANCELLED).*)",  # Slurm ended the job.
        ]
    ),
    re.MULTILINE,
)
_MAX_CAUSE_LENGTH = 400


class InputError(ValueError):
    """A mistake in a config, a flag, a file or an argument. The command line prints it without a traceback."""


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the host or a device ran out of memory. JAX has no class for that error, so its text is searched."""
    return isinstance(error, MemoryError) or any(word in str(error) for word in ("RESOURCE_EXHAUSTED", "Out of memory"))


def cause_of(error: BaseException) -> str:
    """One line on what went wrong in a library, without a full stop, to quote in an `InputError`.

    Orbax and the Hub's libraries wrap the informative error in a vague one, so this describes the innermost.
    """
    while isinstance(error.__cause__, Exception) and str(error.__cause__):
        error = error.__cause__
    text = " ".join(str(error).split())
    # Tensorstore gives the operating system's error code only after several long paths.
    if code := re.search(r"os_error_code='(\d+)'", text):
        return os.strerror(int(code[1]))
    return text[:_MAX_CAUSE_LENGTH].rstrip(".") or type(error).__name__


def last_error(stderr: str) -> str:
    """The one line of a child process's standard error that says why it failed. It is empty if `stderr` is.

    That is rarely the last line: JAX adds a note on the frames that it removed, and libraries log as they shut down.
    """
    stderr = _IGNORED_TRACEBACK.sub("", stderr)
    if failures := list(_FAILURE.finditer(stderr)):
        reason = next(group for group in failures[-1].groups() if group)
        return " ".join(reason.split())
    last_line = stderr.strip().split("\n")[-1]
    return last_line.strip()


def suggest(name: str, choices: Iterable[str], or_list: bool = True) -> str:
    """A sentence that offers the nearest of `choices`. If none is near, it lists them if `or_list` is set."""
    by_lower_case = {choice.lower(): choice for choice in sorted(choices)}
    if nearest := difflib.get_close_matches(name.lower(), by_lower_case, n=1):
        return f"Did you mean {by_lower_case[nearest[0]]}?"
    if by_lower_case and or_list:
        return f"Choose from: {', '.join(by_lower_case.values())}."
    return ""


def require_at_least(minimum: float, owner: object, *fields: str) -> None:
    """Raises unless each named field of the description `owner` is at least `minimum`, or is None. NaN is refused."""
    for field in fields:
        value = getattr(owner, field)
        if value is not None and not value >= minimum:
            raise InputError(f"{type(owner).__name__}.{field} must be at least {minimum}, not {value}.")
