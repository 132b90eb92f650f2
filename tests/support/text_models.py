"""Provides a stub model with a byte-level BPE tokenizer, and chat templates, for tests that run no forward pass."""

from functools import cache
from types import SimpleNamespace

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from circuits import PromptPair, Task
from circuits.prompts.encoding import encode_task

CHAT_MODEL_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPECIAL_TOKENS = ["<|start|>", "<|stop|>", "<think>", "</think>"]
CORPUS = "The user assistant saw met and gave to it is a an cat cats dog cow Tom Ann Lee Mary Paris seven Name = + CC"

_TURN = "<|start|>{{ message.role }}\n{{ content }}<|stop|>\n"
_OPENING_TAG = "{{ '<think>\\n' }}"
_REFORMATTED_REPLY = (
    "message.content if message.role != 'assistant' else '<think>\\n' + (message.content.split('</think>')[0]"
    ".split('<think>')[-1].strip() if '</think>' in message.content else '') + '\\n</think>\\n\\n'"
    " + message.content.split('</think>')[-1].lstrip()"
)


def create_chat_template(content="message.content", generation_suffix="", prefix=""):
    """Return a Jinja template that renders `prefix`, the expression `content` per turn, and `generation_suffix`."""
    loop = f"{{% for message in messages %}}{{% set content = {content} %}}{_TURN}{{% endfor %}}"
    return f"{prefix}{loop}{{% if add_generation_prompt %}}<|start|>assistant\n{generation_suffix}{{% endif %}}"


CHAT_TEMPLATES = {
    "plain": create_chat_template(),
    "opens and removes reasoning": create_chat_template("message.content.split('</think>')[-1]", _OPENING_TAG),
    "opens and reformats reasoning": create_chat_template(_REFORMATTED_REPLY, _OPENING_TAG),
    "reformats reasoning": create_chat_template(_REFORMATTED_REPLY),
}


@cache
def _train_tokenizer():
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(initial_alphabet=alphabet, special_tokens=SPECIAL_TOKENS, show_progress=False)
    backend.train_from_iterator([f" {CORPUS}", *CORPUS.split()], trainer)
    return backend.to_str()


def create_text_model(chat_template=None):
    """Return a stub model with `chat_template`, whose tokens include each digit and each word of `CORPUS`."""
    backend = tokenizers.Tokenizer.from_str(_train_tokenizer())
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=chat_template)
    config = SimpleNamespace(n_ctx=200, d_vocab=len(tokenizer), d_vocab_out=-1, model_name="text")
    return SimpleNamespace(tokenizer=tokenizer, cfg=config)


def create_messages(*contents):
    """Return a user message and an optional assistant message with the texts `contents`."""
    return [{"role": role, "content": text} for role, text in zip(("user", "assistant"), contents, strict=False)]


def build_capital_chat(country):
    """Return the system, user and prefill messages of a chat that asks for the capital of `country`."""
    return [
        {"role": "system", "content": "You know {topic}."},
        *create_messages(f" What is the capital of {country}?", f"In {country}, it is"),
    ]


def encode_pair(model, *arguments, positions=None, **settings):
    """Encode `PromptPair(*arguments)` for `model`, in a task with `settings`."""
    return encode_task(model, Task([PromptPair(*arguments, positions=positions)], **settings))[0]


def decode_pair(model, pair):
    """Return the decoded clean prompt and first answer of the encoded `pair`."""
    return model.tokenizer.decode(pair.clean), model.tokenizer.decode(pair.answers[0])


def decode_positions(model, pair, side="clean"):
    """Return the decoded text at each named position of the encoded `pair`, in the prompt on `side`."""
    ids = pair.get_prompt(side)
    return {
        name: model.tokenizer.decode([ids[index] for index in pair.locate_position_in_prompt(side, name)])
        for name in pair.positions
    }
