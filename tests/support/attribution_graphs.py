"""Shared prompts, random transcoders and assertions for the tests of attribution graphs."""

import numpy as np
import torch

import circuits

TOKEN_IDS = (7, 21, 9, 30, 7, 12, 44)  # longer than the tiny models' sliding window
TARGET_ID = 17
FEATURE_COUNT = 11


def build_cross_layer_transcoder(has_skip=False, reads="mlp_in"):
    """Return a random JumpReLU transcoder for the tiny models."""
    generator = torch.Generator().manual_seed(0)

    def sample(*shape):
        return 0.2 * torch.randn(*shape, generator=generator)

    return circuits.CrossLayerTranscoder(
        encoder_weights=sample(3, FEATURE_COUNT, 24),
        encoder_biases=sample(3, FEATURE_COUNT),
        decoder_weights=[sample(FEATURE_COUNT, 3 - layer, 24) for layer in range(3)],
        decoder_biases=sample(3, 24),
        thresholds=sample(3, FEATURE_COUNT).abs(),
        skip_weights=sample(3, 24, 24) if has_skip else None,
        reads=reads,
    )


def assert_sums_hold(graph, tolerance=1e-4):
    """Assert that each node's incoming edges sum to its input, and that each edge's head parts sum to its weight."""
    inputs = graph.nodes["input"].dropna()
    assert set(inputs.index) == set(graph.nodes.query("kind in ('neuron', 'feature', 'logit')").index)
    sums = graph.edges.groupby("target")["weight"].sum()
    np.testing.assert_allclose(sums[inputs.index], inputs, rtol=tolerance, atol=tolerance)
    adjacency = graph.adjacency
    np.testing.assert_allclose(
        adjacency.head_weights.sum((1, 2)), adjacency.weights[adjacency.crosses_tokens], rtol=tolerance, atol=tolerance
    )
