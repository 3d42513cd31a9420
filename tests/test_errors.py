"""The cause of a child process's failure, from its standard error."""

import traceback

import jax
import pytest

from attnlab.errors import last_error

FRAMES = 'Traceback (most recent call last):\n  File "job.py", line 1, in <module>\n    run()\n'


@pytest.mark.parametrize("filtering", ["quiet_remove_frames", "remove_frames", "off"])
def test_a_failure_in_tracing_gives_its_cause(filtering):
    before = jax.config.jax_traceback_filtering
    jax.config.update("jax_traceback_filtering", filtering)
    try:
        with pytest.raises(TypeError) as failure:
            jax.jit(lambda x: 1 if x else 0)(1)
    finally:
        jax.config.update("jax_traceback_filtering", before)
    cause = last_error("".join(traceback.format_exception(failure.value)))
    assert cause.startswith("jax.errors.TracerBoolConversionError: Attempted boolean conversion") and "\n" not in cause


@pytest.mark.parametrize(
    ("stderr", "cause"),
    [
        ("", ""),
        ("a warning\nKilled\n\n", "Killed"),
        (f"{FRAMES}KeyError: 1\n\nDuring handling, another occurred:\n\n{FRAMES}OSError: full\nmore", "OSError: full"),
        (f"{FRAMES}ValueError: \n  on the next line\nmore\n", "ValueError: on the next line"),
        (f"{FRAMES}AssertionError\nsrun: error: a1: task 0: Exited with exit code 1\n", "AssertionError"),
        (f"{FRAMES}OSError: full\nException ignored in: <function f>\n{FRAMES}KeyError: 1\n", "OSError: full"),
        ("F0104 16:22:01.5 77 gemm.cc:12] Check failed: ok\n*** stack trace: ***\n  @ 0x7f\n", "Check failed: ok"),
        ("Error: No such file.\nW0104 16:22:01.5 77 client.cc:9] Shutting down\n", "Error: No such file."),
        ("slurmstepd: error: Detected 1 oom_kill event\nsrun: error: a1: task 0\n", "Detected 1 oom_kill event"),
    ],
)
def test_the_cause_is_found_among_other_lines(stderr, cause):
    assert last_error(stderr) == cause
