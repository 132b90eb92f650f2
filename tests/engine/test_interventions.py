"""Tests the typed interventions: mask polarity, gradient signs, and combinations that must be rejected."""

import numpy as np
import pytest
import tiny
import torch

from circuits.engine import (
    ActivationSource,
    Complement,
    EdgeGradientMask,
    EdgeReplacement,
    FunctionEdit,
    GradientMask,
    HookSite,
    Intervention,
    MemberMasks,
    PathReplacement,
    Replacement,
    Scope,
    SequenceRunner,
    TaskRunner,
)

CLEAN, CORRUPT, ZERO = ActivationSource.CLEAN, ActivationSource.CORRUPT, ActivationSource.ZERO
EMBEDDING = HookSite("resid", 0)
FULL_MASK = torch.ones(1, 1, 1, dtype=torch.bool)
ZERO_AND_ONE = torch.tensor([False, True]).view(2, 1, 1)


@pytest.fixture
def runner(get_model_and_reference, backend):
    model, _ = get_model_and_reference()
    return TaskRunner(model, tiny.build_task(2))


def get_edge_shape(runner):
    return runner.dimensions.valid_edge_mask.shape


@pytest.mark.parametrize(
    "patch",
    [
        Replacement({EMBEDDING: ZERO_AND_ONE}, CORRUPT),
        Replacement({EMBEDDING: ZERO_AND_ONE.float()}, CORRUPT),
        GradientMask({EMBEDDING: ZERO_AND_ONE.float()}, CORRUPT),
        FunctionEdit({EMBEDDING: ZERO_AND_ONE}, CORRUPT, None, lambda activation, source, *_: source),
        PathReplacement(
            {HookSite("resid", 1): ZERO_AND_ONE}, Intervention(CLEAN, (Replacement({EMBEDDING: FULL_MASK}, CORRUPT),))
        ),
    ],
    ids=lambda patch: type(patch).__name__,
)
def test_node_mask_0_reproduces_base_run_and_1_reproduces_source_run(runner, patch):
    actual = runner.run_intervention(Intervention(CLEAN, (patch,)))
    clean, corrupt = runner.get_baseline_metrics()
    assert np.abs(clean - corrupt).min() > 0.01
    np.testing.assert_allclose(actual, [clean, corrupt], atol=1e-4)


@pytest.mark.parametrize("convert", [torch.Tensor.bool, torch.Tensor.float, lambda mask: Complement(~mask)])
def test_edge_mask_0_reproduces_base_run_and_1_reproduces_source_run(runner, convert):
    mask = ZERO_AND_ONE[..., None].expand(-1, -1, *get_edge_shape(runner))
    actual = runner.run_intervention(Intervention(CLEAN, edges=EdgeReplacement(convert(mask), CORRUPT)))
    np.testing.assert_allclose(actual, runner.get_baseline_metrics(), atol=1e-4)


def test_edge_and_node_gradients_have_equal_sign(runner):
    def compute_gradient(shape, build_intervention):
        mask = torch.zeros(shape, requires_grad=True)
        pairs = [0, 1]
        return runner.compute_gradient(
            build_intervention(mask), mask, pairs, pairs, lambda output, _: runner.compute_metric(output)
        )

    shape = (1, 1, *get_edge_shape(runner))
    actual = compute_gradient(shape, lambda mask: Intervention(CLEAN, edges=EdgeGradientMask(mask, CORRUPT)))
    expected = compute_gradient(shape, lambda mask: Intervention(CLEAN, edges=EdgeReplacement(mask, CORRUPT)))
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)
    # Replacing all outgoing edges of the embedding, which is source 0, is equivalent to replacing the embedding.
    node_gradient = compute_gradient(
        (1, 1, 1), lambda mask: Intervention(CLEAN, (GradientMask({EMBEDDING: mask}, CORRUPT),))
    )
    assert abs(node_gradient.item()) > 0.01
    assert actual[..., 0].sum().item() == pytest.approx(node_gradient.item(), rel=1e-3)


def test_edge_circuit_keep_weights_are_not_copied_or_rounded(runner):
    masks = MemberMasks(runner.dimensions, Scope("edge"), None, runner.get_position_groups([]))
    keep_mask = masks.scatter_weights(torch.full((1, len(masks)), 1e-12))
    mask = masks.build_intervention(keep_mask, CORRUPT, None).edges.mask
    assert mask.keep_mask.data_ptr() == keep_mask.data_ptr()


def test_fractional_mask_result_is_independent_of_requires_grad(runner):
    masks = MemberMasks(runner.dimensions, Scope("node"), None, runner.get_position_groups([]))

    def evaluate_mask(requires_grad):
        weights = torch.full((1, len(masks)), 0.5, requires_grad=requires_grad)
        return runner.run_intervention(masks.build_intervention(masks.scatter_weights(weights), CORRUPT, None))

    actual = evaluate_mask(requires_grad=False)
    np.testing.assert_allclose(actual, evaluate_mask(requires_grad=True), atol=1e-6)
    assert np.abs(actual[0] - runner.get_baseline_metrics()[0]).max() > 0.01


def test_attention_score_patch_applies_in_start_layer(get_model_and_reference):
    """Zero scores also remove the causal mask, so the metric is read at the last token, which has no later keys."""
    model, _ = get_model_and_reference()
    task = tiny.build_task(1)
    intervention = Intervention(CLEAN, (Replacement({HookSite("scores", 2): FULL_MASK}, ZERO),))
    actual = TaskRunner(model, task).run_intervention(intervention)[0, 0]

    pair = task[0]
    hook = ("blocks.2.attn.hook_attn_scores", lambda scores, hook: torch.zeros_like(scores))
    logits = model.run_with_hooks(torch.tensor([pair.clean]), fwd_hooks=[hook])[0, -1]
    expected = logits[pair.answers[0][0]] - logits[pair.wrong_answers[0][0]]
    assert actual == pytest.approx(expected.item(), abs=1e-4)


def test_node_patch_combined_with_edge_patch_is_rejected(runner):
    edges = EdgeReplacement(torch.zeros(1, 1, *get_edge_shape(runner)), CORRUPT)
    with pytest.raises(ValueError, match="cannot also edit 'mlp'"):
        runner.run_intervention(Intervention(CLEAN, (Replacement({HookSite("mlp", 1): FULL_MASK}, ZERO),), edges))


def test_hook_at_nonexistent_site_is_rejected(runner):
    for hook_site in (HookSite("head", 3), HookSite("heads", 0)):
        with pytest.raises(ValueError, match="has no site"):
            SequenceRunner(runner.runtime).run_forward([[3, 4]], {hook_site: [lambda activation, _: activation]})
