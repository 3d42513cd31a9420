"""The table of `attnlab doctor`."""

from collections.abc import Mapping
from typing import Any

from attnlab.attention import backends
from attnlab.attention.devices import Device
from attnlab.attention.doctor import verdicts
from attnlab.attention.doctor.kinds import ONE_DOCUMENT, PACKED
from attnlab.attention.doctor.ranking import fastest_first
from attnlab.attention.doctor.verdicts import Check, Verdict
from attnlab.reports.tables import Table

_NO_DEVICE = Verdict("failed", "the device is in use, or out of memory")


def results(device: Device, found: Mapping[Check, Verdict | None]) -> dict[str, Any]:
    """The object that `--json` prints. Each kind of call has a row for each backend, the fastest first."""
    rows = []
    for kind in dict.fromkeys(check.kind for check in found):
        of_kind = {check.backend: verdict or _NO_DEVICE for check, verdict in found.items() if check.kind == kind}
        ranking = fastest_first(of_kind)
        not_passed = [backend for backend in of_kind if backend not in ranking]
        for backend in [*ranking, *not_passed]:
            rows.append(
                {
                    "kind": str(kind),
                    "shape": list(kind.shapes(device).q.shape),
                    "backend": backend.label,
                    "chosen": ranking[:1] == [backend],
                    **vars(of_kind[backend]),
                }
            )
    checked = {check.backend for check in found}
    unchecked = [backend for backend in backends.BACKENDS if backend.runs_on(device) and backend not in checked]
    return {
        "device": device.name,
        "runtime": device.runtime,
        "verdicts": str(verdicts.folder_of(device)),
        "checks": rows,
        "not_checked": {backend.label: _why_unchecked(backend, found, device) for backend in unchecked},
    }


def as_text(results: dict[str, Any]) -> str:
    """A table for each kind of call, from what `results` returns."""
    tables = []
    for kind in dict.fromkeys(row["kind"] for row in results["checks"]):
        rows = [row for row in results["checks"] if row["kind"] == kind]
        packings = [each for each in (ONE_DOCUMENT, PACKED) if any(each in row["milliseconds"] for row in rows)]
        header = ["backend", "verdict", *(f"{packing}, ms" for packing in packings)]
        cells = [
            [row["backend"], "chosen" if row["chosen"] else row["outcome"], *map(row["milliseconds"].get, packings)]
            for row in rows
        ]
        causes = [f"{row['backend']}: {row['cause']}." for row in rows if row["cause"]]
        tables.append("\n".join([Table(f"{kind}; q is {rows[0]['shape']}", header, cells).text(), *causes]))
    notes = [f"The {label} backend {reason}." for label, reason in results["not_checked"].items()]
    opening = f"{results['device']}. Times are of the forward and the backward pass together."
    notes.append(f"The verdicts are kept in {results['verdicts']}.")
    return "\n\n".join([opening, *tables, "\n".join(notes)])


def _why_unchecked(backend: backends.Backend, found: Mapping[Check, Any], device: Device) -> str | None:
    """The backend served none of the kinds, so its reason for the first one stands for them all."""
    first_check = next(iter(found))
    return backend.unsupported_reason(first_check.kind.abstract_example(device), device)
