"""Checks random models, and prints the shrunk recipe of each that fails."""

import argparse
import collections
import gc
import multiprocessing
import traceback
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch

from smidgen_testing.fuzz.oracle import check, check_temporal
from smidgen_testing.fuzz.programs import Recipe

TEMPORAL_EVERY = 20


def failure(recipe):
    try:
        check(recipe)
    except Exception as error:
        return error
    return None


def outcome_of(seed, shrink):
    """What the seed's model covered."""
    temporal, recipe = seed % TEMPORAL_EVERY == 0, Recipe.random(seed)
    try:
        return check_temporal(seed) if temporal else check(recipe)
    except Exception as error:
        kind, place = type(error), traceback.extract_tb(error.__traceback__)[-1]
        if shrink and not temporal:
            recipe = recipe.shrunk(lambda smaller: type(failure(smaller)) is kind)
        call = f"check_temporal({seed})" if temporal else f"check({recipe})"
        print(f"FAILED {call}\n  {place.filename}:{place.lineno}: {error!r:.600}", flush=True)
        return {"failed"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=40)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--shrink", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    torch.set_num_threads(1)
    gc.freeze()  # or every full collection walks all of torch
    seeds = range(options.first_seed, options.first_seed + options.models)
    outcomes = collections.Counter()
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as pool:
        for done, seen in enumerate(pool.map(partial(outcome_of, shrink=options.shrink), seeds), 1):
            outcomes.update(seen)
            if done % 100 == 0:
                print(f"{done:6} so far, {outcomes['failed']} failed", flush=True)
    for outcome, count in sorted(outcomes.items()):
        print(f"{count:6} {outcome}")
    return bool(outcomes["failed"])


if __name__ == "__main__":
    raise SystemExit(main())
