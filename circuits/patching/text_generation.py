"""Generates completions with activation edits applied, and baseline completions without them.

1. Encode the prompts with a placeholder answer of `max_new_tokens` tokens, so that positions such as `@answer` cover
   the generated tokens as they cover teacher-forced ones.
2. Build the same intervention as `intervene`, with the unedited run as its first variant.
3. Generate all variants of all prompts in shared forward passes, and decode their tokens.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import batched, cycle, islice
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ..config.validation import check_count, check_flag
from ..engine import (
    PADDING_ID,
    ActivationSource,
    HookSite,
    ModelRuntime,
    PatchedGenerator,
    SequenceRunner,
    TokenSampler,
    enforce_full_precision,
    record_example_activations,
)
from ..model_dimensions import ModelDimensions
from ..prompts.encoding import EncodedPair, describe_tokenization, encode_task
from ..prompts.task import Task
from ..prompts.tokenization import Tokenizer
from ..results.provenance import Provenance
from .component_selection import apply_member_positions
from .edit_functions import derive_pair_seeds
from .edits import ParsedEdits, parse_edits
from .generation_result import GeneratedText
from .intervention_builder import VARIANT_BLOCK_SIZE, InterventionBuilder


@enforce_full_precision
def generate_text(
    model: Any,
    prompts: Any,
    edits: Any = None,
    *,
    max_new_tokens: int = 32,
    temperature: float = 0.0,
    seed: int = 0,
    chat: bool = False,
    top_k: int | None = None,
    top_p: float = 1.0,
    stop_at_eos: bool = True,
    dictionaries: Any = None,
) -> GeneratedText:
    """Generate a completion for each of `prompts` with `edits` applied, and a baseline completion without edits.

    An edit with no position applies at every token. `@answer` is each token that predicts a generated token, starting
    with the prompt's last, and `@answer+0` is that token alone. The corrupt run, which `"corrupt"` and the argument
    `other` of a function read, is the corrupt prompt followed by the same generated tokens.

    Args:
        model: A TransformerLens model. Only the end-of-sequence ids of its generation config are used.
        prompts: One prompt or a list of them, each as text, token ids or chat messages. A `Task` supplies its clean
            prompts, and also named positions, corrupt prompts and tokenization settings.
        edits: The edits, as for `intervene`: one dict, or a list or dict of variants. `"mean"` is the mean over the
            prompts' tokens, because generated tokens have no per-position mean.
        max_new_tokens: The maximum number of tokens per completion.
        temperature: The sampling temperature. 0 selects the most probable token.
        seed: The seed for sampling and resampling. A prompt's variants share their random numbers, which do not depend
            on other prompts or on batching. Repeat a prompt to draw several samples.
        chat: Whether to render each text prompt as a user turn in the model's chat template.
        top_k: If set, sample only among this number of most probable tokens.
        top_p: Sample only among the smallest set of most probable tokens with this total probability.
        stop_at_eos: Whether generation terminates at the model's end-of-sequence token.
        dictionaries: A mapping from host site to dictionary, as in `{"r8": sae}`. Edits of features require it.

    Returns:
        `texts` and `token_ids` under the edits, and `baseline_texts` and `baseline_token_ids` without them.

    Raises:
        ValueError: If an argument or an edit is invalid, a prompt and its completion exceed the context length, or an
            edit reads a corrupt run and there are no corrupt prompts.

    Example:
        >>> result = circuits.generate_text(text_model, ["w3 w4", "w5"], {"m0@answer": "zero"}, max_new_tokens=4)
        >>> len(result.texts), len(result.token_ids[0]), result.texts == result.baseline_texts
        (2, 4, False)
    """
    ModelDimensions.from_model(model)  # raises a clear error if `model` is not a model
    _check_settings(max_new_tokens, temperature, seed, top_k, top_p)
    check_flag("chat", chat)
    check_flag("stop_at_eos", stop_at_eos)
    task = prompts if isinstance(prompts, Task) else Task.from_texts(prompts, name="prompts")
    task = task.replace(chat=True) if chat else task
    parsed = ParsedEdits() if edits is None else parse_edits(edits, task, has_position_means=False)
    if isinstance(prompts, Task):
        # `answer` is built in here, so it does not request the derived position of that name.
        members = [
            member.at(None) if member.position == "answer" and member.scope is None else member
            for member in parsed.positioned_members
        ]
        task = apply_member_positions(model, task, members)
    pairs = _encode_prompts(model, task, max_new_tokens, parsed)

    runtime = _build_runtime(model, pairs, dictionaries)
    builder = InterventionBuilder(runtime, task, pairs)
    builder.check_members(parsed.members)
    key_counts = [len(pair.clean) for pair in pairs]
    variants = builder.wrap_functions([[], *parsed.variants], lambda sites: _record_samples(runtime, sites), key_counts)
    sampler = TokenSampler(float(temperature), top_k, float(top_p), derive_pair_seeds(pairs, int(seed)))
    stop_ids = _get_stop_ids(model) if stop_at_eos else ()

    token_ids: list[list[list[int]]] = []
    for block in batched(variants, VARIANT_BLOCK_SIZE, strict=False):
        intervention = builder.build_intervention(ActivationSource.CLEAN, block)
        generator = PatchedGenerator(
            runtime, pairs, intervention, parsed.means, seed, sampler, max_new_tokens, stop_ids
        )
        token_ids += generator.generate_tokens().expand(len(block), -1, -1).tolist()

    settings = {"max_new_tokens": max_new_tokens, "chat": task.chat, **describe_tokenization(model, task)}
    if temperature:
        settings |= {"temperature": float(temperature), "top_k": top_k, "top_p": top_p if top_p < 1 else None}
    if parsed.means is not None:
        settings["means"] = f"{parsed.means.token_count:,} tokens of {parsed.means.corpus}"
    elif "corpus_mean" in parsed.edit_kinds:
        settings["means"] = f"{sum(len(pair.clean) - 1 for pair in pairs):,} tokens of the prompts"
    method = "sampling" if temperature else "greedy decoding"
    notes = (*runtime.dictionary_notes, *task.notes)
    provenance = Provenance.from_sequences(
        SequenceRunner(runtime), task.name, [pair.clean for pair in pairs], method, "text", seed, notes, **settings
    )
    provenance = provenance.add_transfer_note("corpus mean", getattr(parsed.means, "provenance", None))
    return _build_result(Tokenizer(model), pairs, parsed, token_ids, stop_ids, provenance)


def _check_settings(max_new_tokens: Any, temperature: Any, seed: Any, top_k: Any, top_p: Any) -> None:
    check_count("max_new_tokens", max_new_tokens)
    check_count("seed", seed, 0, maximum=2**64 - 1)
    if top_k is not None:
        check_count("top_k", top_k)
    if not (isinstance(temperature, Real) and 0 <= float(temperature) < math.inf):
        raise ValueError(f"temperature is {temperature!r}, but it must be a finite number of at least 0.")
    if not (isinstance(top_p, Real) and 0 < float(top_p) <= 1):
        raise ValueError(f"top_p is {top_p!r}, but it must be greater than 0 and at most 1.")
    if not temperature and (top_k is not None or top_p < 1):
        raise ValueError("top_k and top_p restrict sampling, but temperature is 0. Set temperature, or omit them.")


def _encode_prompts(model: Any, task: Task, max_new_tokens: int, parsed: ParsedEdits) -> list[EncodedPair]:
    """Encode the prompts of `task`, each with a placeholder answer of `max_new_tokens` tokens."""
    if not task.has_answers or task.metric == "text_logprob":
        # A text that is scored needs two tokens, whereas a prompt with an answer needs one.
        task = replace(task, pairs=[pair.replace(answer=0, wrong=None) for pair in task], metric="logprob")
    has_stored_positions = any(member.scope is not None for member in parsed.members)
    pairs = []
    for index, pair in enumerate(encode_task(model, task)):
        prompt_length = max(len(pair.clean), len(pair.corrupt))
        if max_new_tokens > (max_count := model.cfg.n_ctx - prompt_length + 1):
            raise ValueError(
                f"In {task.describe_origin(index)}: the prompt has {prompt_length} tokens and max_new_tokens is "
                f"{max_new_tokens:,}, but the model's context is {model.cfg.n_ctx}. Shorten the prompt, or set "
                f"max_new_tokens to at most {max_count}."
            )
        positions = dict(pair.positions)
        if "answer" in positions and "answer" not in pair.declared_names and not has_stored_positions:
            # `answer` was derived with another position. Reassign it to the last token, which covers generated tokens.
            positions["answer"] = range(len(pair.clean) - 1, len(pair.clean))
        pairs.append(replace(pair, answers=((0,) * max_new_tokens,), wrong=(), positions=positions))
    return pairs


@torch.inference_mode(False)
def _build_runtime(model: Any, pairs: Sequence[EncodedPair], dictionaries: Any) -> ModelRuntime:
    """Return a `ModelRuntime` for `model`, validated up to the maximum prompt-plus-completion length of `pairs`."""
    longest_pair = max(pairs, key=lambda pair: (pair.length, pair.clean))
    longest_sequence = tuple(islice(cycle(longest_pair.clean), longest_pair.length))
    return ModelRuntime(model, [longest_sequence, *(pair.clean for pair in pairs)], dictionaries=dictionaries)


@torch.no_grad()
def _record_samples(runtime: ModelRuntime, hook_sites: Collection[HookSite]) -> dict[HookSite, Tensor]:
    get_activation = record_example_activations(runtime, hook_sites)
    return {hook_site: get_activation(*hook_site)[0] for hook_site in hook_sites}


def _get_stop_ids(model: Any) -> tuple[int, ...]:
    """Return the end-of-sequence ids of the generation config and the tokenizer of `model`."""
    generation_config = getattr(getattr(model, "original_model", None), "generation_config", None)
    stop_ids: set[int] = set()
    for source in (generation_config, getattr(model, "tokenizer", None)):
        eos_ids = getattr(source, "eos_token_id", None)
        stop_ids.update([eos_ids] if isinstance(eos_ids, int) else eos_ids or ())
    return tuple(sorted(stop_ids))


def _build_result(
    tokenizer: Tokenizer,
    pairs: Sequence[EncodedPair],
    parsed: ParsedEdits,
    padded_ids: Sequence[Sequence[Sequence[int]]],
    stop_ids: tuple[int, ...],
    provenance: Provenance,
) -> GeneratedText:
    """Decode `padded_ids`, which is `[run, pair, step]` with the unedited run first."""
    run_ids = tuple(tuple(tuple(id_ for id_ in ids if id_ != PADDING_ID) for ids in run) for run in padded_ids)

    def decode_reply(pair: EncodedPair, ids: tuple[int, ...]) -> str:
        reply_ids = ids[:-1] if ids[-1] in stop_ids else ids
        # SentencePiece drops a leading space, unless the previous token is decoded too.
        context, text = (tokenizer.decode_text(pair.clean[-1:] + suffix) for suffix in ((), reply_ids))
        return text.removeprefix(context) if text.startswith(context) else tokenizer.decode_text(reply_ids)

    return GeneratedText(
        labels=parsed.labels,
        edits=parsed.descriptions,
        prompts=tuple(tokenizer.decode_text([pair.clean[index] for index in pair.content_range]) for pair in pairs),
        run_texts=tuple(tuple(map(decode_reply, pairs, run, strict=True)) for run in run_ids),
        run_token_ids=run_ids,
        run_tokens=tuple(tuple(tuple(tokenizer.decode_incrementally(ids)) for ids in run) for run in run_ids),
        stop_ids=stop_ids,
        provenance=provenance,
    )
