"""Builds circuit scorers on tiny models, and runs single rounds of mask learning with them."""

from unittest import mock

import numpy as np
import tiny
import torch

from circuits.discovery.mask_learner import MaskLearner, Schedule
from circuits.discovery.mask_learning import run_searches
from circuits.discovery.ranking_methods import build_training_set
from circuits.discovery.scoring import CircuitScorer
from circuits.engine import Scope, TaskRunner

SCHEDULE = Schedule(60, (2, 10), step_count=12, learning_rate=0.1, overshoot_weight=0.5, kl_weight=1.0)


def build_scorer(model, level, pair_count=6, positions=(), metric="logit_diff", ablation="corrupt"):
    """Build a scorer for `model` on a random task whose clean prompts have the higher metric value."""
    task = tiny.orient_pairs(model, tiny.build_task(pair_count, answer_lengths=(1, 2), metric=metric))
    return CircuitScorer(TaskRunner(model, task), Scope(level, positions=positions), ablation=ablation)


def learn_mask_logits(scorer, *searches):
    """Run one round for each `(seed, pair_indices)` in `searches`, and return each learner's final mask logits."""

    def request_one_round():
        return (yield np.arange(len(scorer.masks))[::-1].copy(), SCHEDULE)

    training_sets = [build_training_set(scorer.runner, *search) for search in searches]
    with mock.patch.object(
        MaskLearner, "get_member_ranking", autospec=True, side_effect=MaskLearner.get_member_ranking
    ) as get_member_ranking:
        run_searches(scorer, [request_one_round() for _ in searches], training_sets)
    return torch.stack([call.args[0].logits.cpu() for call in get_member_ranking.call_args_list]).numpy()
