"""Samples the minibatches of mask learning: many small ones on a CPU, and fewer large ones under the GPU schedule."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..engine import MemberMasks, TaskRunner
from ..sites import get_level_properties

BASE_ROW_COUNT = 8  # rows per step on a CPU; `Schedule.step_count` assumes this size
MAX_ROW_COUNT = 256
MAX_PAIR_REPEATS = 4  # rows per pair in one step, each with a different circuit size
MAX_MASK_ELEMENTS = 2**24  # summed over the masks of one step
EDGE_ROW_COST = 3  # the approximate time per row of an edge mask, relative to a node mask
MIN_STEP_FRACTION = 0.4  # of `step_count`: Adam needs this many updates to move the mask logits, at any batch size
MAX_POOL_EPOCHS = 3  # consecutive epochs on one pool, while its base runs are cached


@dataclass(frozen=True)
class Minibatch:
    """The pairs of one learner in one optimisation step, as indices into the task."""

    pairs: tuple[int, ...]  # one index per row
    pool: tuple[int, ...]  # the pairs whose base runs are recorded together with these


def get_row_count(runner: TaskRunner, masks: MemberMasks) -> int:
    """Return the maximum minibatch size. It depends on the device type, model and prompts, never on free memory."""
    row_cost = EDGE_ROW_COST if get_level_properties(masks.scope.level).has_edge_members else 1
    max_mask_count = MAX_MASK_ELEMENTS // (masks.column_count * masks.position_groups.count)
    return max(min(runner.min_microbatch_size // row_cost, MAX_ROW_COUNT, max_mask_count), BASE_ROW_COUNT)


def draw_minibatches(
    pairs: list[int], pools: list[list[int]], row_count: int, step_count: int, rng: np.random.Generator
) -> list[Minibatch]:
    """Return one minibatch per step, such that each of `pairs` occurs at least once.

    Args:
        pairs: The indices of the training pairs.
        pools: A partition of a superset of `pairs`, from `TaskRunner.split_into_pools`.
        row_count: The maximum number of rows per minibatch.
        step_count: The number of steps at `BASE_ROW_COUNT` rows. Larger minibatches have less gradient noise, so
            they take fewer steps.
        rng: The generator that shuffles the pairs.
    """
    training_indices = set(pairs)
    if row_count == BASE_ROW_COUNT:
        step_count = max(step_count, len(pairs) // row_count + len(pools))
        epoch_count = min(max(step_count * row_count // (2 * len(pairs)), 1), MAX_POOL_EPOCHS)
        return list(itertools.islice(_iterate_minibatches(pools, training_indices, epoch_count, rng), step_count))
    # These minibatches are fixed, so that tensor shapes repeat and a CUDA graph can replay each step.
    indices = [index for pool in pools for index in pool if index in training_indices]
    chunks = [tuple(chunk.tolist()) for chunk in np.array_split(indices, math.ceil(len(indices) / row_count))]
    minibatches = [Minibatch(chunk * min(row_count // len(chunk), MAX_PAIR_REPEATS), chunk) for chunk in chunks]
    step_fraction = min(max(math.sqrt(BASE_ROW_COUNT / len(minibatches[0].pairs)), MIN_STEP_FRACTION), 1)
    step_count = max(round(step_fraction * step_count), len(chunks))
    return list(itertools.islice(itertools.cycle(minibatches), step_count))


def _iterate_minibatches(
    pools: list[list[int]], training_indices: set[int], epoch_count: int, rng: np.random.Generator
) -> Iterator[Minibatch]:
    """Yield shuffled minibatches of `training_indices` indefinitely, `epoch_count` epochs per item of `pools`."""
    for pool in itertools.cycle(pools):
        indices = [index for index in pool if index in training_indices]
        for _ in range(epoch_count if indices else 0):
            chunks = np.array_split(rng.permutation(indices), math.ceil(len(indices) / BASE_ROW_COUNT))
            yield from (Minibatch(tuple(chunk.tolist()), tuple(pool)) for chunk in chunks)
