"""Checks random models, and prints the shrunk recipe of each that fails."""

import argparse
import collections
import traceback

import torch

from smidgen_testing.fuzz.oracle import check
from smidgen_testing.fuzz.programs import Recipe


def failure(recipe):
    try:
        check(recipe)
    except Exception as error:
        return error
    return None


def report(recipe, error):
    smallest = recipe.shrunk(lambda smaller: type(failure(smaller)) is type(error))
    place = traceback.extract_tb(error.__traceback__)[-1]
    print(f"FAILED {smallest}\n  {place.filename}:{place.lineno}: {error!r:.600}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=40)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    outcomes = collections.Counter()
    for seed in range(options.first_seed, options.first_seed + options.models):
        recipe = Recipe.random(seed)
        try:
            outcomes[check(recipe) or "agreed"] += 1
        except Exception as error:
            outcomes["failed"] += 1
            report(recipe, error)
        if outcomes.total() % 100 == 0:
            print(f"{outcomes.total():6} so far", flush=True)
    for outcome, count in outcomes.most_common():
        print(f"{count:6} {outcome}")
    return bool(outcomes["failed"])


if __name__ == "__main__":
    raise SystemExit(main())
