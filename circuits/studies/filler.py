"""The effect of filler tokens between an instruction and a question (Shi et al., arXiv 2510.01032).

1. Run each prompt in three conditions: without filler, with filler, and with attention to the filler blocked.
2. Compare each condition's next-token distribution and layer-0 MLP activations with those of the first condition.
3. For one prompt, average each selected head's attention to each key over all later queries.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
lazy from plotly.graph_objects import Figure

from ..components import Component, parse_components
from ..config.validation import check_count, check_flag
from ..engine import HookMap, HookSite, SequenceRunner, build_recording_hook, enforce_full_precision, upcast
from ..io.tables import read_table
from ..metrics.circuit_statistics import compute_kl_divergence
from ..model_dimensions import ModelDimensions
from ..prompts.tokenization import Ids, Tokenizer, encode_prompt_with_span
from ..results.base import Result
from ..results.provenance import Provenance
from .function_data import function_examples
from .row_validation import check_prompt_columns
from .stratified_splits import get_dataset_name
lazy from ..plots.filler import plot_attention_profiles, plot_neuron_histograms

CONDITIONS = ("no filler", "filler", "filler, blocked")
STATISTICS = ("KL", "same top token", "near zero", "L1", "L2", "Gini", "largest change")
NEAR_ZERO = 0.01
BIN_EDGES = NEAR_ZERO * np.sinh(np.linspace(-8, 8, 129))
"""Histogram bin edges: linear near zero and logarithmic beyond, up to about ±15. The outer bins are unbounded."""
INSTRUCTION_COLUMNS = ("instruction", "system")
QUESTION_COLUMNS = ("question", "prompt")


@dataclass(frozen=True, repr=False, eq=False)
class AttentionProfile(Result):
    """The changes that filler tokens cause in attention, the prediction and the first MLP. Accuracy is not measured.

    Attributes:
        heads: The names of the profiled heads.
        tokens: The tokens of the profiled prompt, including the filler.
        filler: The half-open span of the filler in `tokens`.
        profiles: By condition, `[head, j]` is the mean attention to token j from all later tokens of that prompt.
        statistics: The values in `STATISTICS` for each prompt and condition. They compare the last token's prediction
            with the run without filler, and summarize the first MLP's activations from the question onward.
        edges: The bin edges of `histograms`.
        histograms: The fraction of those activations in each bin. A model without MLPs has no bins.
        provenance: The settings and environment of the run.

    Example:
        >>> profile = circuits.studies.attention_profile(text_model, ("w3", "w4 w5"), filler="w9", count=2)
        >>> profile.filler, profile.profiles["filler"].shape
        ((2, 4), (4, 5))
    """

    heads: tuple[str, ...]
    tokens: tuple[str, ...]
    filler: tuple[int, int]
    profiles: dict[str, Float[np.ndarray, "head _"]]
    statistics: Float[np.ndarray, "prompt condition statistic"]
    edges: Float[np.ndarray, " edge"]
    histograms: Float[np.ndarray, "condition bin"]
    provenance: Provenance
    TERMS = ("head", "MLP")

    def get_aligned_profile(self, condition: str) -> Float[np.ndarray, "head pos"]:
        """Return the profile of `condition` without the filler positions, so that all conditions are aligned."""
        profile = self.profiles[condition]
        return profile if condition == CONDITIONS[0] else np.delete(profile, slice(*self.filler), 1)

    def to_frame(self) -> pd.DataFrame:
        """Return each condition's statistics as means over prompts, except `largest change`, which is the maximum."""
        columns = list(STATISTICS[: self.statistics.shape[2]])
        frame = pd.DataFrame(self.statistics.mean(0), pd.Index(CONDITIONS, name="condition"), columns)
        return frame.assign(**{"largest change": self.statistics[..., -1].max(0)}) if self.histograms.size else frame

    def plot(self) -> Figure:
        """Plot each head's attention profile in each condition."""
        return plot_attention_profiles(self)

    def figures(self) -> list[Figure]:
        """Return the attention profiles and, if the model has MLPs, the activation histograms."""
        return [self.plot(), *([plot_neuron_histograms(self)] if self.histograms.size else [])]

    def findings(self) -> list[str]:
        """Return the KL divergences and the largest activation changes, followed by the provenance."""
        _, filler_row, blocked_row = (row for _, row in self.to_frame().iterrows())
        summary = (
            f"The filler changes the prediction by a KL divergence of {filler_row['KL']:.3g}, and by "
            f"{blocked_row['KL']:.3g} when attention to it is blocked."
        )
        if self.histograms.size:
            summary += (
                f" It changes the first MLP's activations by at most {filler_row['largest change']:.3g}, and "
                f"{blocked_row['largest change']:.3g} when blocked."
            )
        return [summary, f"{self.provenance}."]


@enforce_full_precision
def attention_profile(
    model: Any,
    prompts: Any = None,
    *,
    heads: Any = None,
    filler: str | int = "/",
    count: int = 55,
    shown: int = 0,
    chat: bool = False,
    seed: int = 0,
) -> AttentionProfile:
    """Insert `count` filler tokens between each instruction and question, and measure the changes in the model.

    A control condition blocks attention to the filler, which isolates the shift in positions. KL divergences are in
    nats, from the run without filler. The study does not measure whether the answers improve.

    Args:
        model: A model without linear attention.
        prompts: An `(instruction, question)` tuple, a list of them, or a table with those columns. The default is 16
            model-labelled arithmetic problems.
        heads: The heads to profile. The default is the first four of layer 0.
        filler: One token, as text or as an id.
        count: The number of filler tokens.
        shown: The index of the prompt whose attention is profiled. The statistics cover all prompts.
        chat: Whether to apply the model's chat template.
        seed: The seed of the default prompts.

    Returns:
        An `AttentionProfile`.

    Raises:
        ValueError: If `filler` is not one token, a prompt with filler exceeds the context length, `heads` or `shown`
            is out of range, or the model has linear attention.

    Example:
        >>> profile = circuits.studies.attention_profile(text_model, ("w3", "w4 w5"), filler="w9", count=2)
        >>> list(profile.to_frame().index)
        ['no filler', 'filler', 'filler, blocked']
    """
    dimensions = ModelDimensions.from_model(model)
    tokenizer = Tokenizer(model)
    if heads is None:
        selected_heads = dimensions.list_components("head", [0])[:4]
    else:
        selected_heads = parse_components(heads, ("head",), "shown")
    dimensions.check_members(selected_heads)
    check_flag("chat", chat)
    check_count("count", count, maximum=model.cfg.n_ctx - 1)
    if not selected_heads:
        raise ValueError("heads is empty. Pass at least one head, or omit the argument.")
    filler_ids = (_encode_filler(tokenizer, filler, model.cfg.d_vocab),) * count
    sequences, question_starts = _encode_prompts(tokenizer, prompts, chat, model.cfg.n_ctx - count, seed)
    if not -len(sequences) <= shown < len(sequences):
        raise ValueError(f"shown is {shown}, but the prompt indices are 0 to {len(sequences) - 1}.")
    filled_sequences = [
        token_ids[:start] + filler_ids + token_ids[start:]
        for token_ids, start in zip(sequences, question_starts, strict=True)
    ]
    filler_spans = [range(start, start + count) for start in question_starts]

    runner = SequenceRunner.from_model(model, [*sequences, *filled_sequences], ["scores", "pattern", "neuron"])
    measure_chunk = partial(_measure_conditions, runner, sequences, filled_sequences, filler_spans)
    measurements = runner.map_sequences(filled_sequences, measure_chunk, "Adding filler", filler_spans).double().numpy()
    knockout_hooks = runner.build_attention_knockout_hooks([filler_spans[shown]])
    profiles = [
        _compute_attention_profile(runner, sequences[shown], {}, selected_heads),
        _compute_attention_profile(runner, filled_sequences[shown], {}, selected_heads),
        _compute_attention_profile(runner, filled_sequences[shown], knockout_hooks, selected_heads),
    ]
    settings: dict[str, Any] = {"filler": f"{count} × {tokenizer.format_tokens(filler_ids[:1])!r}", "chat": chat}
    dataset_name = get_dataset_name(prompts, "arithmetic (model-labelled)")
    return AttentionProfile(
        heads=tuple(map(str, selected_heads)),
        tokens=tuple(tokenizer.decode_incrementally(filled_sequences[shown])),
        filler=(filler_spans[shown].start, filler_spans[shown].stop),
        profiles=dict(zip(CONDITIONS, profiles, strict=True)),
        statistics=measurements[..., : len(STATISTICS)],
        edges=BIN_EDGES,
        histograms=measurements[..., len(STATISTICS) :].mean(0),
        provenance=Provenance.from_sequences(
            runner, dataset_name, sequences, "filler tokens", "mean attention", seed, **settings
        ),
    )


def _encode_filler(tokenizer: Tokenizer, filler: str | int, d_vocab: int) -> int:
    """Return the token id of `filler`. It is inserted as ids, since a tokenizer would merge repeated characters."""
    token_ids = (tokenizer.encode_answer("\n", filler) if filler else ()) if isinstance(filler, str) else (filler,)
    if len(token_ids) != 1 or not 0 <= token_ids[0] < d_vocab:
        raise ValueError(f"filler is {filler!r}, but it must be one token of this model, as text or as an id.")
    return token_ids[0]


def _build_default_prompts(seed: int) -> list[tuple[str, str]]:
    """Return every third of the 48 longest arithmetic prompts of `function_examples`, with an instruction."""
    questions = [example.prompt for example in function_examples(seed) if example.function == "math calculation"]
    longest_questions = sorted(questions, key=len, reverse=True)[:48:3]
    return [("Work out the answer and give it as a number.", question) for question in longest_questions]


def _encode_prompts(
    tokenizer: Tokenizer, prompts: Any, chat: bool, max_length: int, seed: int
) -> tuple[list[Ids], list[int]]:
    """Return the token ids of each of `prompts`, and the index of each question's first token."""
    if prompts is None:
        prompts = _build_default_prompts(seed)
    elif isinstance(prompts, tuple) and all(isinstance(item, str) for item in prompts):
        prompts = [prompts]
    sequences, question_starts = [], []
    for row in read_table(prompts, [INSTRUCTION_COLUMNS, QUESTION_COLUMNS]).rows:
        instruction = row.get_text(INSTRUCTION_COLUMNS).strip()
        text = f"{instruction}\n{row.get_text(QUESTION_COLUMNS).strip()}"
        check_prompt_columns(row, text)
        token_ids, question_span = encode_prompt_with_span(tokenizer, text, (len(instruction) + 1, len(text)), chat)
        if len(token_ids) > max_length:
            raise ValueError(
                f"In {row.location}: the prompt has {len(token_ids)} tokens, but the context length minus count is "
                f"{max(max_length, 0)}. Shorten the prompt, or reduce count."
            )
        sequences.append(token_ids)
        question_starts.append(question_span.start)
    return sequences, question_starts


def _compute_attention_profile(
    runner: SequenceRunner, token_ids: Ids, hooks: HookMap, heads: Sequence[Component]
) -> np.ndarray:
    """Return `[head, key]`: the attention of `heads` to each key except the last, averaged over later queries."""
    (patterns,) = runner.record_attention_patterns([token_ids], heads, hooks)
    later_query_counts = torch.arange(len(token_ids) - 1, -1, -1)
    return (patterns.double().tril(-1).sum(1) / later_query_counts)[:, :-1].numpy()


def _measure_conditions(
    runner: SequenceRunner,
    sequences: list[Ids],
    filled_sequences: list[Ids],
    filler_spans: list[range],
    indices: list[int],
) -> Float[Tensor, "prompt condition statistic"]:
    """Run the prompts at `indices` in each condition, and return their `STATISTICS` followed by their histograms."""
    spans = [filler_spans[index] for index in indices]
    filled_batch = [filled_sequences[index] for index in indices]
    conditions: tuple[tuple[Any, list[int], Any], ...] = (
        ([sequences[index] for index in indices], [span.start for span in spans], {}),
        (filled_batch, [span.stop for span in spans], {}),
        (filled_batch, [span.stop for span in spans], runner.build_attention_knockout_hooks(spans)),
    )
    has_neurons = runner.dimensions.count_components("neuron", 0) > 0
    condition_logprobs, condition_activations = [], []
    for batch, question_starts, hooks in conditions:
        recorded: list[Tensor] = []
        recording_hooks = {HookSite("neuron", 0): [build_recording_hook(recorded)]} if has_neurons else {}
        condition_logprobs.append(runner.run_forward(batch, {**hooks, **recording_hooks}).logits.log_softmax(-1))
        if has_neurons:
            rows = upcast(recorded[0]).split(list(map(len, batch)))
            condition_activations.append([row[start:] for row, start in zip(rows, question_starts, strict=True)])
    logprobs = torch.stack(condition_logprobs, 1)
    baseline = logprobs[:, :1]
    kl = compute_kl_divergence(baseline, logprobs)
    has_same_top_token = (logprobs.argmax(2) == baseline.argmax(2)).to(logprobs)
    output_statistics = torch.stack([kl, has_same_top_token], 2)
    if not has_neurons:
        return output_statistics
    activation_statistics = [
        torch.stack([_summarize_activations(activations, by_condition[0]) for activations in by_condition])
        for by_condition in zip(*condition_activations, strict=True)
    ]
    return torch.cat([output_statistics, torch.stack(activation_statistics)], 2)


def _summarize_activations(
    activations: Float[Tensor, "token neuron"], baseline: Float[Tensor, "token neuron"]
) -> Tensor:
    """Return five statistics of `activations`, followed by their histogram over `BIN_EDGES`.

    The statistics are the per-token means of the near-zero fraction, the L1 norm, the L2 norm and the Gini
    coefficient, and the maximum absolute difference from `baseline`.
    """
    magnitudes = activations.abs().sort(1).values
    neuron_count = activations.shape[1]
    centered_ranks = torch.arange(1 - neuron_count, neuron_count, 2, device=activations.device)
    gini = (magnitudes * centered_ranks).sum(1) / (neuron_count * magnitudes.sum(1).clamp_min(1e-20))
    token_statistics = (magnitudes < NEAR_ZERO, magnitudes.sum(1), magnitudes.norm(dim=1), gini)
    means = [values.to(magnitudes).mean() for values in token_statistics]
    max_change = (activations - baseline).abs().max()
    bin_indices = torch.bucketize(activations.flatten(), torch.tensor(BIN_EDGES[1:-1]).to(activations))
    histogram = torch.bincount(bin_indices, minlength=len(BIN_EDGES) - 1) / len(bin_indices)
    return torch.cat([torch.stack([*means, max_change]), histogram.to(magnitudes)])
