"""Scores the guard from two probe runs of the same cases: one without it and one with it."""

import argparse
from collections import Counter
from pathlib import Path

from bigsafe.evidence.records import FAILURE_VERDICTS, read_records


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    entries = [entry for path in parser.parse_args().results for entry in read_records(path)]
    unguarded = {(e.call.target, e.call.op, e.case): e.verdict for e in entries if not e.guarded}
    outcomes: dict[str, Counter[str]] = {}
    for entry in (entry for entry in entries if entry.guarded):
        # A case that was right with no repair ran just as it would have without the guard.
        implied = "right" if (entry.verdict, entry.detail) == ("right", "") else "not run"
        baseline = unguarded.get((entry.call.target, entry.call.op, entry.case), implied)
        category = "failed" if baseline in FAILURE_VERDICTS else baseline
        outcomes.setdefault(category, Counter())[entry.verdict] += 1
        if entry.verdict != "right" and (entry.verdict, baseline) != ("skipped", "skipped"):
            print(f"{entry.call.op} {entry.case}: {baseline}, then {entry.verdict}. {entry.detail}")
    for category, counts in outcomes.items():
        shares = (
            f"{n} {verdict} ({n / counts.total():.1%})" for verdict, n in counts.most_common()
        )
        print(f"Of {counts.total()} cases that were {category} unguarded: {', '.join(shares)}")


if __name__ == "__main__":
    main()
