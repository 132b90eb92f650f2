"""Head mappings and relation scores, compared with dense vocabulary × vocabulary matrices."""

from functools import cache

import numpy as np
import planted
import pytest
import tiny
import torch

from circuits import studies
from circuits.patching import roles
from circuits.studies import head_mappings

RELATIONS = {"same": [(index, index) for index in range(40)], "next": [(index // 2, index + 1) for index in range(40)]}
RELATION_TOP_K = {"same": 1, "next": 10}


@cache
@torch.no_grad()
def compute_reference_maps(reference):
    """Return the mappings by head, and the `[sign, head, relation]` scores, from the dense matrices of `reference`."""
    embeddings = reference.hf_model.get_input_embeddings()(torch.arange(tiny.VOCAB_SIZE))

    def compute_first_mlp_output(token_id):
        def isolate_token(site, layer, value):
            return {("resid", 0): embeddings[token_id, None], ("attn", 0): value * 0}.get((site, layer))

        _, activations = reference.run_with_cache([token_id], isolate_token)
        return activations["mlp", 0]

    mlp_outputs = torch.cat([compute_first_mlp_output(token_id) for token_id in range(tiny.VOCAB_SIZE)])
    mappings = {}
    scores = np.empty((2, 12, len(RELATIONS)))
    for row, (layer, head) in enumerate(np.ndindex(3, 4)):
        inputs = mlp_outputs if layer else embeddings
        outputs, logits = reference.compute_value_map(layer, head, inputs)
        salient_ids = (outputs.norm(dim=1) / inputs.norm(dim=1)).topk(30).indices.tolist()
        mappings[f"a{layer}.h{head}"] = tuple(
            (str(token_id), tuple(map(str, logits[token_id].topk(5).indices.tolist()))) for token_id in salient_ids
        )
        for column, (name, pairs) in enumerate(RELATIONS.items()):
            for sign_index, sign in enumerate((1, -1)):
                top_ids = (sign * logits).topk(RELATION_TOP_K[name]).indices.tolist()
                scores[sign_index, row, column] = np.mean([target in top_ids[source] for source, target in pairs])
    return mappings, scores


@pytest.mark.parametrize("family", ["gpt2", "pythia", "llama", "olmo2", "gemma2"])
def test_chunked_maps_match_dense_reference(get_model_and_reference, backend, family, monkeypatch):
    monkeypatch.setattr(head_mappings, "TOKEN_CHUNK_SIZE", 20)
    monkeypatch.setattr(head_mappings, "LOGIT_CHUNK_SIZE", 7)
    model, reference = get_model_and_reference(family)
    result = studies.vocabulary_maps(model, RELATIONS, check=False)
    expected_mappings, (expected_scores, expected_suppression) = compute_reference_maps(reference)
    assert result.mappings == expected_mappings
    assert result.scores == pytest.approx(expected_scores)
    assert result.suppression == pytest.approx(expected_suppression)


@pytest.mark.transformer_lens
@pytest.mark.parametrize("family", ["gptj", "opt"])
@pytest.mark.filterwarnings("ignore:A hook on")
def test_read_only_attention_hooks_support_importance_and_maps_but_not_saliency(family, monkeypatch):
    model = tiny.attach_word_tokenizer(tiny.build_model(family))
    assert studies.importance(model, planted.build_examples(32, 2), method="ablation").scores.any()

    monkeypatch.setattr(roles, "SEQUENCE_COUNT", 1)
    head_roles = studies.vocabulary_maps(model).roles
    tokens = head_roles.provenance.example.split("|")
    token_ids = torch.tensor([[1 if token == "<s>" else int(token[1:]) for token in tokens]])
    patterns = torch.cat(tiny.build_hugging_face_model(family)(token_ids, output_attentions=True).attentions)
    expected = patterns[:, :, 20:, 0].mean(2).flatten().detach()
    np.testing.assert_allclose(head_roles.to_frame()["first-token sink"], expected, atol=1e-5)

    with pytest.raises(ValueError, match="(pattern|scores).* cannot be used"):
        studies.saliency(model, tiny.build_questions(model))
