"""Compares guarded calls under a lowered limit with unguarded ones, on random cases."""

import argparse
import secrets
import sys
from collections import Counter
from contextlib import closing
from importlib import import_module

from fuzz.runner import FAILING, PASSING, Outcome, run_case, run_cases

GENERATOR_MODULES = {"torch": "fuzz.torch_calls", "onnx": "fuzz.onnx_graphs"}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("runtime", choices=GENERATOR_MODULES)
    parser.add_argument("--cases", type=int, default=100_000, help="valid cases to run")
    parser.add_argument("--seed", type=int, help="the first seed (default: a random one)")
    parser.add_argument("--jobs", type=int, default=1, help="worker processes")
    parser.add_argument("--replay", type=int, nargs="+", metavar="SEED", help="run only these")
    options = parser.parse_args()
    generate_case = import_module(GENERATOR_MODULES[options.runtime]).generate_case
    if options.replay:
        results = [run_case(generate_case, seed) for seed in options.replay]
        for result in results:
            print(f"seed {result.seed}: {result.outcome} {result.name}\n{result.detail}")
        return any(result.outcome in FAILING for result in results)

    first_seed = secrets.randbelow(10**12) if options.seed is None else options.seed
    print(f"first seed {first_seed}", flush=True)
    outcomes: Counter[Outcome] = Counter()
    exclusions: Counter[str] = Counter()
    failures: Counter[str] = Counter()
    with closing(run_cases(generate_case, first_seed, options.jobs)) as results:
        for seed, outcome, name, detail in results:
            outcomes[outcome] += 1
            if outcome is Outcome.EXCLUDED:
                exclusions[detail] += 1
            elif outcome in FAILING:
                failures[name] += 1
                # One traceback for each op keeps a frequent failure from hiding the others.
                print(f"seed {seed}: {outcome} {name}", flush=True)
                if failures[name] == 1:
                    print(detail, flush=True)
            if sum(outcomes[valid] for valid in PASSING + FAILING) >= options.cases:
                break
    for bug, count in exclusions.most_common():
        print(f"excluded {count}: {bug}")
    print(", ".join(f"{outcomes[outcome]} {outcome}" for outcome in Outcome))
    return bool(failures)


sys.exit(main())
