"""Tests the handling of BOS and of SentencePiece's implicit leading space."""

from types import SimpleNamespace

import tokenizers
from text_models import encode_pair
from tokenizers import decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import circuits
from circuits import PromptPair, Task
from circuits.prompts.tokenization import Tokenizer


def test_bos_is_prepended_once_and_only_to_plain_text(gpt2):
    bos_id = gpt2.tokenizer.bos_token_id
    pair = encode_pair(gpt2, "I like", "I hate", "cats")
    assert pair.clean.count(bos_id) == 1 and pair.bos and bos_id not in pair.answers[0]
    assert encode_pair(gpt2, "<|endoftext|>I like", "<|endoftext|>I hate", "cats").clean == pair.clean
    assert encode_pair(gpt2, "I like", "I hate", "cats", bos=False).clean == pair.clean[1:]
    assert encode_pair(gpt2, [40, 588], [40, 5465], 11875).clean == (40, 588)
    assert encode_pair(gpt2, [40, 588], [40, 5465], 11875, bos=True).clean == pair.clean
    for bos in (False, True):
        summary = circuits.summarize(gpt2, Task([PromptPair("I like", "I hate", "cats", "it")], bos=bos))
        assert summary.provenance.bos == bos
        assert ("without BOS" in repr(summary)) != bos


def test_sentencepiece_adds_no_implicit_space_or_substitute_bos():
    vocabulary = ["</s>", "▁", "\n", "▁to", "▁Mary", "Mary", "▁13", "02", "▁02", "▁1302", "▁year"]
    backend = tokenizers.Tokenizer(models.Unigram([(token, -1.0) for token in vocabulary], 0))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Metaspace()
    hf_tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", bos_token=None)
    hf_tokenizer.bos_token = hf_tokenizer.eos_token  # TransformerLens makes the same substitution
    tokenizer = Tokenizer(SimpleNamespace(tokenizer=hf_tokenizer))
    assert tokenizer.bos_id is None
    for prompt, answer, expected in [("to", "Mary", "▁Mary"), ("to ", " Mary", "▁Mary"), ("year 13", "02", "02")]:
        assert tokenizer.encode_answer(prompt, answer) == (vocabulary.index(expected),)
