"""Test loading a model from a single state dict file."""

import json
import os

import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
import transformers
from model_fixtures import TEST_IDS

import circuits
from circuits.models import state_dicts

pytestmark = pytest.mark.transformer_lens
UNEMBEDDING_BIAS = torch.linspace(-1, 1, tiny.VOCAB_SIZE)


def convert_to_lens_state_dict(module):
    """Return the weights of the GPT-2 `module` under `HookedTransformer` key names, with `UNEMBEDDING_BIAS` added."""
    decoder = module.transformer
    weights = {
        "embed.W_E": decoder.wte.weight,
        "pos_embed.W_pos": decoder.wpe.weight,
        "unembed.W_U": decoder.wte.weight.T,
        "unembed.b_U": UNEMBEDDING_BIAS,
        "ln_final.w": decoder.ln_f.weight,
        "ln_final.b": decoder.ln_f.bias,
    }
    for layer, block in enumerate(decoder.h):
        block_weights = {"attn.W_O": block.attn.c_proj.weight.view(4, 6, 24), "attn.b_O": block.attn.c_proj.bias}
        for index, site in enumerate("QKV"):
            columns = slice(24 * index, 24 * index + 24)
            block_weights[f"attn.W_{site}"] = block.attn.c_attn.weight[:, columns].view(24, 4, 6).transpose(0, 1)
            block_weights[f"attn.b_{site}"] = block.attn.c_attn.bias[columns].view(4, 6)
        for name, projection in (("in", block.mlp.c_fc), ("out", block.mlp.c_proj)):
            block_weights |= {f"mlp.W_{name}": projection.weight, f"mlp.b_{name}": projection.bias}
        for name, norm in (("ln1", block.ln_1), ("ln2", block.ln_2)):
            block_weights |= {f"{name}.w": norm.weight, f"{name}.b": norm.bias}
        block_weights |= {"attn.mask": torch.ones(3, 3, dtype=torch.bool), "attn.IGNORE": torch.tensor(-torch.inf)}
        weights |= {f"blocks.{layer}.{name}": tensor for name, tensor in block_weights.items()}
    return {name: tensor.detach().clone() for name, tensor in weights.items()}


def test_transformer_lens_state_dict_loads_without_vocabulary_padding(tmp_path, monkeypatch):
    monkeypatch.setattr(state_dicts, "GPT2_VOCAB_SIZE", tiny.VOCAB_SIZE)
    monkeypatch.setattr(state_dicts, "PADDED_VOCAB_SIZE", tiny.VOCAB_SIZE + 3)
    module = tiny.build_hugging_face_model("gpt2")
    weights = convert_to_lens_state_dict(module)
    weights |= {name: F.pad(weights[name], (0, 3)) for name in ("unembed.W_U", "unembed.b_U")}
    weights["embed.W_E"] = F.pad(weights["embed.W_E"], (0, 0, 0, 3))
    checkpoint = {"model": {f"_orig_mod.{name}": tensor for name, tensor in weights.items()}, "step": 3}
    torch.save(checkpoint, tmp_path / "checkpoint.pt")
    tiny.attach_word_tokenizer(tiny.build_model()).tokenizer.save_pretrained(tmp_path / "words")
    model = circuits.load_model(tmp_path, tokenizer=transformers.AutoTokenizer.from_pretrained(tmp_path / "words"))
    expected = module(TEST_IDS).logits + UNEMBEDDING_BIAS
    torch.testing.assert_close(model(TEST_IDS), expected)
    torch.testing.assert_close(circuits.add_gates(model, bias=np.inf)(TEST_IDS), expected)
    assert circuits.patch(circuits.add_gates(model), tiny.build_task(2)).provenance.engine == "fast"


def test_hugging_face_state_dict_requires_matching_config(tmp_path):
    module = tiny.build_hugging_face_model("gpt2")
    config_directory = tmp_path / "base"
    weights_path = tmp_path / "weights.pth"
    module.config.save_pretrained(config_directory)
    torch.save(module.state_dict(), weights_path)
    model = circuits.load_model(weights_path, base=str(config_directory))
    torch.testing.assert_close(model(TEST_IDS), module(TEST_IDS).logits)
    (config_directory / "config.json").write_text(json.dumps(module.config.to_dict() | {"n_layer": 4}))
    with pytest.raises(ValueError, match=r"do not match .* see transformer\.h\.3"):
        circuits.load_model(weights_path, base=str(config_directory))


def test_pickled_code_is_not_executed(tmp_path):
    marker_directory = tmp_path / "executed"

    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(marker_directory),)

    torch.save({"embed.W_E": DirectoryCreator()}, tmp_path / "checkpoint.pt")
    with pytest.raises(ValueError, match="never executed"):
        circuits.load_model(tmp_path / "checkpoint.pt")
    assert not marker_directory.exists()
