"""The table in which `autoplan` compares the layouts that it considered."""

from ipujax._planning.candidates import Candidate, Fitting, Refusal, describe, devices_used
from ipujax._reports.display import Table, in_bytes, in_seconds

_RUNNERS_UP = 5


def table_of(found: list[Fitting], refused: list[Refusal], slower: list[Candidate]) -> Table:
    best = found[0].candidate

    def row(candidate: Candidate, outcome: str) -> list[str]:
        return [
            describe(candidate.layout),
            candidate.executor,
            f"{candidate.seconds / best.seconds if best.seconds else 1:.2f}x",
            outcome,
        ]

    def why_slower(candidate: Candidate) -> str:
        reasons = {
            "no faster, and less simple": candidate.seconds == best.seconds,
            f"uses {(used := devices_used(candidate.layout))} device(s)": used < devices_used(best.layout),
            "repeats forward passes": candidate.layout.recompute and not best.layout.recompute,
            f"idles {candidate.bubble:.0%} of the time": candidate.bubble > best.bubble + 0.005,
            "exchanges more": candidate.exchange_seconds > best.exchange_seconds,
        }
        return "; ".join(reason for reason, holds in reasons.items() if holds) or "more work on a device"

    rows = []
    for candidate, need, _, seconds in found:
        outcome = [f"chosen: {in_bytes(need)} on the fullest device"] * (candidate is best)
        rows.append(
            row(candidate, "; ".join(outcome if seconds is None else [*outcome, f"measured {in_seconds(seconds)}"]))
        )
    for candidate, size, exact in refused[:_RUNNERS_UP]:
        rows.append(row(candidate, f"over budget: needs {'' if exact else 'at least '}{in_bytes(size)}"))
    rows += [row(candidate, why_slower(candidate)) for candidate in slower[:_RUNNERS_UP]]
    header = ["replicas x mapping, schedule", "executor", "predicted time", "outcome"]
    return Table("Layouts considered", header, rows, left=[header[0], header[1], header[3]])
