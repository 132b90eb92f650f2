"""Attention saliency from a question's key tokens to the model's answer (Luo et al., arXiv 2601.07422).

1. Generate an answer to each question greedily, and label it correct or incorrect.
2. Balance the labels within each relation, and fit a linear probe for the label on the residual stream.
3. On held-out questions, compute |A ⊙ ∂L/∂A| for the attention weights A, and sum it over the key tokens.
4. Block attention to the key tokens, and record the change in the probe's logit.

With `target="logprob"`, there is no probe, and steps 3 and 4 use the answer's log-probability.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import regex
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from ..config import emit_warning
from ..config.validation import check_count, check_flag
from ..engine import HookFn, HookSite, PackedIndex, SequenceRunner, enforce_full_precision
from ..prompts.tokenization import Ids, Tokenizer, encode_prompt_with_span
from ..results.provenance import Provenance, get_labelled_models
from .questions import Question, fact_questions, read_questions
from .saliency_result import Pathways, Saliency
from .stratified_splits import create_stratified_splits, get_dataset_name, is_dataset_mapping
from .truth_probe import TruthProbe, fit_truth_probe

TARGET_DESCRIPTIONS = {
    "loss": "the probe's loss",
    "logit": "the probe's logit",
    "logprob": "the answer's log-probability",
}
MIN_CLASS_SIZE = 15
FOLD_COUNTS = (3, 1, 2)  # training, validation and test
MAX_LOGPROB_QUESTIONS = 300
_NOT_ABBREVIATION = r"(?<!\b\p{Lu}|^\W*\d|\b(?:St|Dr|Mr|Mrs|Ms|Mt|Jr|Gen|Prof|Sen|Rev|Capt|Col|Lt))"
_SENTENCE_END = regex.compile(rf"\w.*?((?<![:\n])\n|{_NOT_ABBREVIATION}[.!?](?!\w))", regex.DOTALL)


@dataclass(frozen=True)
class AnsweredQuestion:
    """A prompt followed by the model's answer, with the token spans of the key and of the answer."""

    token_ids: Ids
    key_span: range
    answer_span: range
    is_correct: bool


@enforce_full_precision
def saliency(
    models: Any,
    data: Any = None,
    *,
    target: str = "logit",
    n: int = 1000,
    max_tokens: int | None = None,
    chat: bool = False,
    seed: int = 0,
) -> Saliency:
    """Measure the saliency |A ⊙ ∂L/∂A| of attention from each question's key tokens to the generated answer.

    Saliency is unsigned and first-order: it does not show whether the attention helps the answer. A model and dataset
    with fewer than 15 correct or 15 incorrect answers get no probe and no scores, with a warning.

    Args:
        models: One model or `{label: model}`, with a tokenizer and without linear attention.
        data: A file, a directory, a table, a list of `Question`, or `{label: data}`. The default is `fact_questions()`.
        target: The scalar L. `"logit"` is the logit of a probe for answer correctness. `"loss"` is that probe's loss,
            as in the paper. `"logprob"` is the answer's log-probability, which needs no probe.
        n: The maximum number of questions that are sampled from each dataset.
        max_tokens: The number of generated tokens. The default is 8, or 24 with `chat`.
        chat: Whether to apply the model's chat template.
        seed: The seed of the sample, the split and the bootstrap.

    Returns:
        A `Saliency` with one run per model and dataset.

    Raises:
        ValueError: If `data` is malformed, a question and its answer exceed the context length, or no run has enough
            correct and incorrect answers for a probe.

    Example:
        >>> question = circuits.studies.Question("w3 w4 w5", "w6", key="w3")
        >>> result = circuits.studies.saliency(text_model, [question], target="logprob", max_tokens=2)
        >>> list(result.to_frame().columns)
        ['question', 'key', 'answer', 'correct', 'to_answer', 'to_all', 'before', 'blocked']
    """
    if target not in TARGET_DESCRIPTIONS:
        raise ValueError(f"There is no target {target!r}. Use {', '.join(TARGET_DESCRIPTIONS)}.")
    check_flag("chat", chat)
    if max_tokens is None:
        max_tokens = 24 if chat else 8
    check_count("n", n)
    check_count("max_tokens", max_tokens)
    labelled_models = get_labelled_models(models)
    datasets = data if is_dataset_mapping(data) else {get_dataset_name(data, "facts (model-labelled)"): data}
    questions = {
        str(name): _sample_questions(fact_questions() if dataset is None else read_questions(dataset, chat), n, seed)
        for name, dataset in datasets.items()
    }
    if not labelled_models or not questions or not all(questions.values()):
        raise ValueError("saliency needs at least one model, and at least one question in each dataset.")
    # All prompts are validated before any model runs.
    encoded_prompts = {
        (label, name): _encode_questions(model, questions[name], chat, max_tokens)
        for label, model in labelled_models.items()
        for name in questions
    }
    runs = tuple(
        _analyze_dataset(labelled_models[label], label, name, questions[name], prompts, target, max_tokens, chat, seed)
        for (label, name), prompts in encoded_prompts.items()
    )
    if all(run.problem for run in runs):
        raise ValueError(" ".join(run.format_summary() for run in runs))
    for run in runs:
        if run.problem or run.at_chance:
            emit_warning(run.format_summary())
    return Saliency(target, runs)


def _sample_questions(questions: list[Question], max_count: int, seed: int) -> list[Question]:
    """Sample at most `max_count` of `questions` without replacement, preserving their order."""
    indices = np.sort(np.random.default_rng(seed).permutation(len(questions))[:max_count])
    return [questions[index] for index in indices]


def _encode_questions(
    model: Any, questions: Sequence[Question], chat: bool, max_tokens: int
) -> list[tuple[Ids, range]]:
    """Return the token ids and key span of each of `questions`.

    Raises `ValueError` if a prompt plus `max_tokens` generated tokens exceeds the context length of `model`.
    """
    tokenizer = Tokenizer(model)
    prompts = [
        encode_prompt_with_span(tokenizer, question.prompt, question.span or (0, 0), chat) for question in questions
    ]
    for question, (token_ids, _) in zip(questions, prompts, strict=True):
        if len(token_ids) + max_tokens > model.cfg.n_ctx:
            raise ValueError(
                f"In {question.origin or repr(question.prompt[:40])}: the question and its answer have "
                f"{len(token_ids) + max_tokens} tokens, but the model's context length is {model.cfg.n_ctx}. "
                "Shorten the question, or reduce max_tokens."
            )
    return prompts


def _analyze_dataset(
    model: Any,
    model_label: str,
    dataset_name: str,
    questions: list[Question],
    prompts: list[tuple[Ids, range]],
    target: str,
    max_tokens: int,
    chat: bool,
    seed: int,
) -> Pathways:
    """Generate answers to `questions` with `model`, fit any probe, and compute the attention saliency of `target`.

    `prompts` contains each question's token ids and key span.
    """
    rng = np.random.default_rng(seed)
    prompt_ids = [token_ids for token_ids, _ in prompts]
    # The runner is validated at the length that generation reaches.
    full_length_inputs = [token_ids + (token_ids * max_tokens)[:max_tokens] for token_ids in prompt_ids]
    runner = SequenceRunner.from_model(model, full_length_inputs, ["scores", "pattern", "resid"])
    answered, answer_texts = _generate_answers(runner, questions, prompts, max_tokens, chat)
    correct = np.array([item.is_correct for item in answered])

    probe = None
    problem = ""
    notes: tuple[str, ...] = ()
    scored_indices = np.sort(rng.permutation(len(answered))[:MAX_LOGPROB_QUESTIONS])
    if target != "logprob":
        balanced_indices = _balance_classes(correct, [question.relation for question in questions], rng)
        if problem := _describe_class_shortage(correct, balanced_indices):
            scored_indices = balanced_indices[:0]
        else:
            labels = correct[balanced_indices]
            split_keys = [(prompt_ids[index], questions[index].key) for index in balanced_indices]
            splits, notes = create_stratified_splits(
                labels.astype(int), split_keys, FOLD_COUNTS, seed, ("wrong", "right")
            )
            hidden_states = runner.compute_span_means(
                [answered[index].token_ids for index in balanced_indices],
                [HookSite("resid", layer + 1) for layer in range(runner.dimensions.n_layers)],
                [answered[index].answer_span for index in balanced_indices],
            )
            probe = fit_truth_probe(hidden_states.numpy(), labels, splits, seed)
            scored_indices = balanced_indices[splits[-1]]

    scored = [answered[index] for index in scored_indices]
    measurements = np.empty((4, 0)) if problem else compute_answer_saliency(runner, scored, target, probe).numpy().T
    to_answer, to_all, before, blocked = measurements.astype(float)
    if probe is None:  # a key that ends the prompt predicts the first answer token, so blocking cannot remove it
        blocked[np.array([item.key_span.stop == item.answer_span.start for item in scored], bool)] = np.nan
    settings: dict[str, Any] = {"max_tokens": max_tokens, "chat": chat}
    return Pathways(
        model=model_label,
        data=dataset_name,
        right=int(correct.sum()),
        wrong=int((~correct).sum()),
        problem=problem,
        layer=probe.layer if probe else None,
        auc=probe.auc if probe else (np.nan,) * 3,
        questions=tuple(questions[index].prompt for index in scored_indices),
        keys=tuple(str(questions[index].key) for index in scored_indices),
        answers=tuple(answer_texts[index] for index in scored_indices),
        correct=correct[scored_indices],
        to_answer=to_answer,
        to_all=to_all,
        before=before,
        blocked=blocked,
        provenance=Provenance.from_sequences(
            runner, dataset_name, prompt_ids, "saliency", TARGET_DESCRIPTIONS[target], seed, notes, **settings
        ),
    )


def _generate_answers(
    runner: SequenceRunner, questions: list[Question], prompts: list[tuple[Ids, range]], max_tokens: int, chat: bool
) -> tuple[list[AnsweredQuestion], list[str]]:
    """Decode greedily from `prompts`, and return the answers, graded against `questions`, and their texts."""
    tokenizer = Tokenizer(runner.model)
    prompt_ids = [token_ids for token_ids, _ in prompts]
    continuations = runner.generate_tokens(prompt_ids, max_tokens, lambda _: lambda logits, _: logits.argmax(-1))
    answered, answer_texts = [], []
    for question, (token_ids, key_span), continuation in zip(questions, prompts, continuations.tolist(), strict=True):
        answer_ids = _truncate_answer(tokenizer, continuation, chat)
        text = tokenizer.hf_tokenizer.decode(answer_ids, skip_special_tokens=True)
        answer_span = range(len(token_ids), len(token_ids) + len(answer_ids))
        answered.append(AnsweredQuestion(token_ids + answer_ids, key_span, answer_span, question.is_answered_by(text)))
        answer_texts.append(text)
    return answered, answer_texts


def _truncate_answer(tokenizer: Tokenizer, continuation: list[int], chat: bool) -> Ids:
    """Truncate `continuation` before its first special token, retaining at least one token.

    If `chat` is False, there is no end-of-turn token, so the answer is also truncated to its first sentence.
    """
    decode = tokenizer.hf_tokenizer.decode
    special_ids = set(tokenizer.hf_tokenizer.all_special_ids)
    stop = next((index for index, token_id in enumerate(continuation) if token_id in special_ids), len(continuation))
    answer_ids = continuation[: max(stop, 1)]
    sentence_end = None if chat else _SENTENCE_END.search(decode(answer_ids))
    if sentence_end is None:
        return tuple(answer_ids)
    length = next(length for length in count(1) if len(decode(answer_ids[:length])) >= sentence_end.start(1))
    return tuple(answer_ids[:length])


def _balance_classes(
    correct: Bool[np.ndarray, " question"], relations: Sequence[str | None], rng: np.random.Generator
) -> np.ndarray:
    """Return the indices of a subsample with equally many correct and incorrect answers in each relation.

    This prevents a probe from predicting `correct` from the relation. Questions without a relation are all retained.
    """
    selected_indices = []
    for relation in dict.fromkeys(relations):
        indices = rng.permutation([index for index, name in enumerate(relations) if name == relation])
        is_correct = correct[indices]
        correct_indices, incorrect_indices = indices[is_correct], indices[~is_correct]
        class_size = None if relation is None else min(len(correct_indices), len(incorrect_indices))
        selected_indices += [*correct_indices[:class_size], *incorrect_indices[:class_size]]
    return np.sort(np.array(selected_indices, dtype=int))


def _describe_class_shortage(correct: Bool[np.ndarray, " question"], balanced_indices: np.ndarray) -> str:
    """Return an error message if `balanced_indices` has fewer than `MIN_CLASS_SIZE` items of a class, else `""`."""
    minority_count = min(correct[balanced_indices].sum(), (~correct[balanced_indices]).sum())
    if minority_count >= MIN_CLASS_SIZE:
        return ""
    if correct.all() or not correct.any():
        cause = f"no answer is {'incorrect' if correct.any() else 'correct'}"
    elif len(balanced_indices) < len(correct):
        cause = f"the smaller class has {minority_count} after balancing each relation"
    else:
        cause = f"the smaller class has {minority_count}"
    return (
        f"a probe needs {MIN_CLASS_SIZE} correct and {MIN_CLASS_SIZE} incorrect answers, and {cause}. "
        'Use other questions, or target="logprob".'
    )


def compute_answer_saliency(
    runner: SequenceRunner, answered: Sequence[AnsweredQuestion], target: str, probe: TruthProbe | None
) -> Float[Tensor, "question 4"]:
    """Compute the attention saliency of `target`, and the effect of an attention knockout, for each of `answered`.

    Returns:
        Four columns: the saliency from the key to the answer, the saliency from the key to all later tokens, the
        readout of `_compute_readout`, and that readout with attention to the key blocked.
    """
    layers = range(runner.dimensions.n_layers if probe is None else probe.layer + 1)
    # An answer token's log-probability is computed at the preceding position.
    offset = 1 if probe is None else 0

    def compute_chunk(indices: list[int]) -> Tensor:
        batch = [answered[index] for index in indices]
        key_spans = [item.key_span for item in batch]
        masks: list[tuple[Tensor, PackedIndex]] = []

        def apply_gradient_mask(pattern: Tensor, tokens: PackedIndex) -> Tensor:
            """Multiply `pattern` by a mask of ones, whose gradient is A ⊙ ∂L/∂A."""
            mask = torch.ones_like(pattern, requires_grad=True)
            masks.append((mask, tokens))
            return pattern * mask

        mask_hooks = {HookSite("pattern", layer): [apply_gradient_mask] for layer in layers}
        readout = objective = _compute_readout(runner, batch, mask_hooks, probe)
        if target == "loss":
            labels = torch.tensor([item.is_correct for item in batch]).to(readout)
            objective = torch.nn.functional.binary_cross_entropy_with_logits(readout, labels, reduction="none")
        gradients = torch.autograd.grad(objective.sum(), [mask for mask, _ in masks])
        _, tokens = masks[0]
        # The mean over heads and the sum over layers give [query token, key position].
        attention_saliency = torch.stack([gradient.to(readout).abs().mean(1) for gradient in gradients]).sum(0)
        key_positions = torch.arange(attention_saliency.shape[1], device=runner.device)
        is_key = runner.build_span_predicate(key_spans)(tokens.row[:, None], key_positions)
        query_saliency = (attention_saliency * is_key).sum(1)

        def sum_over_queries(spans: list[range]) -> Tensor:
            is_in_span = runner.build_span_predicate(spans)(tokens.row, tokens.pos)
            return torch.zeros_like(readout).index_add(0, tokens.row, query_saliency * is_in_span)

        answer_spans = [range(item.answer_span.start - offset, item.answer_span.stop - offset) for item in batch]
        later_spans = [
            range(min(item.key_span.stop, item.answer_span.start - offset), len(item.token_ids)) for item in batch
        ]
        with torch.no_grad():
            blocked_readout = _compute_readout(runner, batch, runner.build_attention_knockout_hooks(key_spans), probe)
        return torch.stack([sum_over_queries(answer_spans), sum_over_queries(later_spans), readout, blocked_readout], 1)

    sequences = [item.token_ids for item in answered]
    cache_key = (answered, target, probe)
    return runner.map_sequences(sequences, compute_chunk, "Scoring saliency", cache_key, requires_grad=True)


def _compute_readout(
    runner: SequenceRunner,
    batch: Sequence[AnsweredQuestion],
    hooks: Mapping[HookSite, Sequence[HookFn]],
    probe: TruthProbe | None,
) -> Float[Tensor, " row"]:
    """Run `batch` with `hooks`, and return the logit of `probe`, or each answer's log-probability if it is None."""
    answer_spans = [item.answer_span for item in batch]
    if probe is None:
        output_starts = [span.start - 1 for span in answer_spans]
        logits = runner.run_forward([item.token_ids[:-1] for item in batch], hooks, output_starts).logits
        answer_ids = [token_id for item in batch for token_id in item.token_ids[item.answer_span.start :]]
        logprobs = logits.log_softmax(-1).gather(1, torch.tensor(answer_ids, device=runner.device)[:, None])
        return torch.stack([row.sum() for row in logprobs.split(list(map(len, answer_spans)))])
    recorded: list[Tensor] = []
    probe_site = HookSite("resid", probe.layer + 1)
    probe_hooks = {**hooks, probe_site: [runner.build_span_mean_hook(answer_spans, recorded)]}
    runner.run_to_hook_site(probe_site, [item.token_ids for item in batch], probe_hooks)
    return recorded[0] @ torch.from_numpy(probe.weight).to(recorded[0]) + probe.bias
