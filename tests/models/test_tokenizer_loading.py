"""Test that `load_model` preserves the behaviour of the supplied tokenizer."""

import json

import pytest
import tiny
import tokenizers
import transformers
from model_fixtures import compute_logit_difference

import circuits
from circuits.prompts.tokenization import Tokenizer

pytestmark = pytest.mark.transformer_lens


def save_tokenizer(directory, **special_tokens):
    words = ["<unk>", "<s>", "</s>", *(f"w{index}" for index in range(3, 50))]
    vocabulary = {word: index for index, word in enumerate(words)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special_tokens).save_pretrained(directory)


@pytest.mark.parametrize("from_directory", [False, True])
def test_modified_tokenizer_is_not_reloaded_from_disk(tmp_path, from_directory):
    module = tiny.build_hugging_face_model("llama")
    module.save_pretrained(tmp_path)
    save_tokenizer(tmp_path, bos_token="<s>", eos_token="</s>")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    tokenizer.add_tokens(["<new>"])
    tokenizer.chat_template = "w7 {{ messages[0].content }}"
    model = circuits.load_model(tmp_path if from_directory else module, tokenizer=tokenizer)
    summary = circuits.summarize(model, circuits.Task([circuits.PromptPair("w4 <new> w5", "w4 w6 w5", 8, 9)]))
    assert summary.clean[0] == pytest.approx(compute_logit_difference(module, [1, 4, 50, 5], 8, 9), abs=1e-4)
    assert model.tokenizer.chat_template == tokenizer.chat_template
    assert model.cfg.d_vocab == tiny.VOCAB_SIZE
    assert model.to_tokens("w4 <new>").tolist() == [[1, 4, 50]]
    assert tokenizer.pad_token is None
    assert circuits.add_gates(model).tokenizer.encode("<new>", add_special_tokens=False) == [50]


@pytest.mark.parametrize("special_tokens", [{"eos_token": "</s>"}, {"unk_token": "<unk>"}])
def test_tokenizer_config_without_bos_key_adds_no_bos(tmp_path, special_tokens):
    module = tiny.build_hugging_face_model("llama")
    module.save_pretrained(tmp_path)
    save_tokenizer(tmp_path, **special_tokens)
    assert "bos_token" not in json.loads((tmp_path / "tokenizer_config.json").read_text())
    model = circuits.load_model(tmp_path)
    summary = circuits.summarize(model, circuits.Task([circuits.PromptPair("w4 w3 w5", "w4 w6 w5", 8, 9)]))
    assert Tokenizer(model).bos_id is None
    assert summary.clean[0] == pytest.approx(compute_logit_difference(module, [4, 3, 5], 8, 9), abs=1e-4)
