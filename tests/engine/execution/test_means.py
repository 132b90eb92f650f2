"""Tests mean ablation for pairs that have no other pair of equal length."""

import numpy as np
import pytest
import tiny
from reference_model import build_patch_hook
from unaligned_pairs import INDEX_MAPS, LONG_PROMPT, SHORT_PROMPT, UNALIGNED_TASK, remap_attention_terms

import circuits


@pytest.mark.filterwarnings("ignore:.*only one other")
@pytest.mark.parametrize("site", ["head", "pattern"])
@pytest.mark.parametrize("templates", [(None, None), ("a", "b")])
def test_single_pair_group_uses_mean_over_aligned_prompts_of_other_groups(
    get_model_and_reference, backend, site, templates
):
    model, reference = get_model_and_reference("llama")
    pairs = [
        pair.replace(answer=3 + index, wrong=10 + index, template=templates[index])
        for index, pair in enumerate(UNALIGNED_TASK)
    ]
    task = UNALIGNED_TASK.replace(pairs=pairs)

    def align_activation(activation, base_ids, source_ids):
        if base_ids == source_ids:
            return activation
        query_map, key_map = INDEX_MAPS[base_ids, source_ids], INDEX_MAPS[source_ids, base_ids]
        return remap_attention_terms(activation, query_map, key_map) if site == "pattern" else activation[query_map]

    pool_sum = sum(
        align_activation(reference.run_with_cache(ids)[1][site, 1], LONG_PROMPT, ids)
        for ids in (LONG_PROMPT, SHORT_PROMPT)
    )

    def run_ablated(_, clean_ids, corrupt_ids):
        mean = align_activation(align_activation(pool_sum / 2, corrupt_ids, LONG_PROMPT), clean_ids, corrupt_ids)
        return reference.run_with_cache(clean_ids, build_patch_hook({(site, 1): mean}, [(site, 1, 2, None)]))[0]

    actual = circuits.patch(model, task, site, layers=1, ablation="mean").per_prompt[2]
    np.testing.assert_allclose(actual, reference.compute_effects(task, "noise", run_ablated), atol=2e-4, rtol=1e-3)


def test_mean_of_one_distinct_pair_is_rejected(get_model_and_reference):
    model, _ = get_model_and_reference()
    with pytest.raises(ValueError, match="1 distinct pair"):
        circuits.patch(model, tiny.build_task(1).select([0, 0]), ablation="mean")
