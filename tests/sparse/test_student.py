"""Tests the training decoder against the TransformerLens model and the fast path."""

import pytest
import tiny
import torch
from sparse_training import TOKEN_IDS, create_decoders

from circuits.engine.backends.fast import FastBackend
from circuits.engine.forward_plan import ForwardPlan
from circuits.nn.network import apply_soft_cap
from circuits.nn.sequence_batch import SequenceBatch
from circuits.sparse.soft_gates import GateNoise
from circuits.sparse.student import HeadPatch


def compute_logits(decoder, resid):
    logits = decoder.network.unembed(decoder.compute_hidden_states(resid).flatten(0, 1))
    return apply_soft_cap(logits, decoder.network.logit_soft_cap)


@pytest.mark.slow
@pytest.mark.parametrize("family", [*tiny.CORE_FAMILIES, "olmo3", "granite", "gpt-oss", "qwen3.5"])
def test_decoder_forward_matches_model_and_fast_path(family):
    model = tiny.build_model(family)
    ids = TOKEN_IDS[:3]
    teacher, student = create_decoders(model, ramp_width=1.5)
    teacher_logits = compute_logits(teacher, teacher(ids).resid)
    torch.testing.assert_close(teacher_logits, model(ids).flatten(0, 1), atol=1e-4, rtol=1e-4)

    generator = torch.Generator().manual_seed(0)
    for parameter in student.parameters():
        parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)
    sequences = SequenceBatch.from_token_ids(ids, ids.device)
    expected = FastBackend(student.export_network()).run(sequences, ForwardPlan()).resid
    output = student(ids, GateNoise(torch.tensor(0.3), seed=0, row_indices=[0, 1, 2], step_row_count=3))
    torch.testing.assert_close(output.resid.flatten(0, 1), expected, atol=1e-4, rtol=1e-4)
    assert 0 < output.densities.mean() < 0.9


def test_head_patch_matches_transformer_lens_hook(dense_model):
    teacher, _ = create_decoders(dense_model)
    clean_ids = TOKEN_IDS[:2]
    corrupt_ids = TOKEN_IDS[2:4]
    keep_masks = [torch.ones(2, 4), torch.tensor([[1.0, 0.0, 1.0, 1.0]] * 2), torch.ones(2, 4)]
    resid = teacher(clean_ids, patch=HeadPatch(keep_masks, teacher(corrupt_ids).head_outputs)).resid
    corrupt_z = dense_model.run_with_cache(corrupt_ids)[1]["blocks.1.attn.hook_z"]

    def patch_head(z, hook):
        return torch.cat([z[:, :, :1], corrupt_z[:, :, 1:2], z[:, :, 2:]], 2)

    expected = dense_model.run_with_hooks(clean_ids, fwd_hooks=[("blocks.1.attn.hook_z", patch_head)]).flatten(0, 1)
    torch.testing.assert_close(compute_logits(teacher, resid), expected, atol=1e-4, rtol=1e-4)
