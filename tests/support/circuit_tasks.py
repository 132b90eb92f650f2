"""Builds tasks for tests of circuits and positions on tiny random models."""

from functools import cache

import tiny
import torch

import circuits
from circuits import PromptPair, Task

SLOT_INDICES = {"slot1": [1], "slot2": [3], "changed": [5], "end": [7], "other": [0, 2, 4, 6]}


@cache
def build_oriented_task(model, pair_count):
    """Return `pair_count` random pairs, each with a positive gap on `model`."""
    return tiny.orient_pairs(model, tiny.build_task(pair_count))


def build_max_gap_task(model, prompts, **settings):
    """Return a task of (clean, corrupt, pair settings) `prompts`, with the answers that maximise each gap."""
    pairs = []
    for clean, corrupt, pair_settings in prompts:
        logit_changes = model(torch.tensor([clean]))[0, -1] - model(torch.tensor([corrupt]))[0, -1]
        logit_changes[[*clean, *corrupt]] = 0  # no prompt may contain its answers
        pairs.append(PromptPair(clean, corrupt, logit_changes.argmax(), logit_changes.argmin(), **pair_settings))
    return Task(pairs, **settings)


@cache
def build_slot_task(model):
    """Return 12 pairs whose derived positions are `SLOT_INDICES`. `slot1` is constant in the first 4 pairs."""
    prompts = []
    for index in range(12):
        clean = [3, 10 + index // 4, 4, 20 + index, 5, 6, 7, 8]
        prompts.append((clean, [*clean[:5], 40 + index, *clean[6:]], {"template": "t"}))
    return build_max_gap_task(model, prompts)


def replace_positions_by_indices(names):
    """Return `names` with each named position of `build_slot_task` expanded to its token indices."""
    parts = (name.split("@") for name in names)
    return [f"{member}@{index}" for member, position in parts for index in SLOT_INDICES[position]]


def round_trip_result(result, directory):
    """Save `result` in `directory` and return the loaded copy."""
    result.save(directory / "result.json")
    return circuits.load(directory / "result.json")
