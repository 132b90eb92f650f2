"""Computes components' direct effects on the logits, for `logit_attribution` and `top_tokens`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..components import Component
from ..engine import DirectPath, TaskRunner, build_all_node_masks, get_hook_site, upcast
from ..prompts.encoding import EncodedPair
from .edited_task import EditedTask, find_continuation, list_row_offsets
from .edits import ParsedEdits
from .positions import compute_position_weights

LOGIT_CHUNK_SIZE = 256  # the maximum number of tokens whose full-vocabulary logits are in memory simultaneously


class _Target(NamedTuple):
    """A weighted sum of the logits at one token of a pair's sequences."""

    continuation_index: int
    position: int
    token_ids: tuple[int, ...]
    weights: tuple[float, ...]


class _LogitTargets:
    """The targets of one batch of `pairs`, whose final residual is `final_residuals`, with one row per continuation.

    Attributes:
        pair_indices: Each target's index in `pairs`.
        directions: The vector whose dot product with the unembedding's input is each target's centred logit sum.
        logit_sums: The weighted sum of each target's logits, each minus the mean logit.
        softmax_terms: For a pair with wrong answers, the offset from `logit_sums` to a sum of log-probabilities.
    """

    def __init__(self, direct_path: DirectPath, pairs: Sequence[EncodedPair], final_residuals: Tensor) -> None:
        indexed_targets = [(index, target) for index, pair in enumerate(pairs) for target in _list_targets(pair)]
        offsets = list_row_offsets(pairs)
        rows = [offsets[index] + target.continuation_index for index, target in indexed_targets]
        self.pair_indices = torch.tensor([index for index, _ in indexed_targets])
        self.token_indices = rows, [target.position for _, target in indexed_targets]
        self.final_residual = final_residuals[self.token_indices]
        token_ids = pad_sequence([torch.tensor(target.token_ids) for _, target in indexed_targets], batch_first=True)
        weight_rows = [torch.tensor(target.weights, dtype=torch.double) for _, target in indexed_targets]
        weights = pad_sequence(weight_rows, batch_first=True)
        answer_directions, logits = direct_path.compute_answer_directions(token_ids, self.final_residual)
        self.directions = torch.einsum("pa,pad->pd", weights.to(answer_directions), answer_directions)
        self.logit_sums = (weights * logits.cpu()).sum(1)
        self.softmax_terms = torch.zeros_like(self.logit_sums)

        # Where the weights sum to 0, as at the first token of two answers, the mean logit and the softmax cancel.
        net_weights = weights.sum(1)
        has_wrong = torch.tensor([bool(pair.wrong) for pair in pairs])[self.pair_indices]
        uncentred_indices = (net_weights.abs() > 1e-9).nonzero()[:, 0]
        for chunk in uncentred_indices.split(LOGIT_CHUNK_SIZE) if len(uncentred_indices) else ():
            mean_direction, mean_logit = direct_path.compute_vocabulary_mean(self.final_residual[chunk])
            self.directions[chunk] -= (net_weights[chunk, None].to(mean_direction) * mean_direction).to(self.directions)
            self.logit_sums[chunk] -= net_weights[chunk] * mean_logit.cpu()
            if has_wrong[chunk].any():
                log_normalizer = upcast(direct_path.compute_logits(self.final_residual[chunk])).logsumexp(1).cpu()
                self.softmax_terms[chunk] = net_weights[chunk] * (mean_logit.cpu() - log_normalizer) * has_wrong[chunk]


def _list_targets(pair: EncodedPair) -> list[_Target]:
    """Return the `_Target`s of `pair`, which sum to the mean correct-answer minus mean wrong-answer logit sum."""
    if pair.scores_text:
        weight = 1 / (len(pair.clean) - 1)
        return [_Target(0, position, (token_id,), (weight,)) for position, token_id in enumerate(pair.clean[1:])]
    weights_by_prefix = defaultdict[tuple[int, ...], dict[int, float]](lambda: defaultdict(float))
    for answers, sign in ((pair.answers, 1), (pair.wrong, -1)):
        for answer in answers:
            for length, token_id in enumerate(answer):
                weights_by_prefix[answer[:length]][token_id] += sign / len(answers)
    last_index = len(pair.clean) - 1
    return [
        _Target(find_continuation(pair, prefix), last_index + len(prefix), tuple(weights), tuple(weights.values()))
        for prefix, weights in weights_by_prefix.items()
    ]


@torch.no_grad()
def attribute_logits(edited_task: EditedTask, direct_path: DirectPath) -> Float[Tensor, "name pair"]:
    """Return the direct logit effects per clean prompt: one row per source node, a bias row and a softmax row."""
    runner = edited_task.runner
    source_indices = runner.dimensions.source_indices
    # The row of the biases first accumulates the total.
    effects = torch.zeros(len(source_indices) + 2, len(runner), dtype=torch.double)
    hook_sites = [direct_path.final_site, *build_all_node_masks(runner.dimensions)]
    items = edited_task.iterate_activations(hook_sites, clean_only=True, all_continuations=True)
    for pair_indices, _, hook_site, values in items:
        if hook_site == direct_path.final_site:  # the first hook site of each batch
            targets = _LogitTargets(direct_path, [runner.encoded_pairs[index] for index in pair_indices], values)
            task_indices = torch.tensor(pair_indices)[targets.pair_indices]
            effects[-2:].index_add_(1, task_indices, torch.stack([targets.logit_sums, targets.softmax_terms]))
            continue
        outputs = direct_path.compute_site_outputs(hook_site, values[targets.token_indices])
        normed_outputs = direct_path.apply_final_norm(outputs, targets.final_residual)
        contributions = torch.einsum("pnd,pd->np", normed_outputs, targets.directions).double().cpu()
        start = source_indices[Component("input") if hook_site.site == "resid" else Component(*hook_site)]
        effects[start : start + len(contributions)].index_add_(1, task_indices, contributions)
    effects[-2] -= effects[:-2].sum(0)  # each layer's additivity was validated, so the remainder is due to biases
    return effects


@dataclass(frozen=True)
class DirectOutputs:
    """A component's contribution to the unembedding's input, at each token of one position in the clean prompts.

    Attributes:
        direct_path: The map from the residual stream to the logits.
        pair_indices: The pair index of each token.
        normed: The contribution after the final norm, divided by the position's token count. Its sum over one pair's
            tokens is therefore their mean.
        final_residual: The final residual, which determines the scale factors of a logit soft cap.
    """

    direct_path: DirectPath
    pair_indices: Int[Tensor, " token"]
    normed: Float[Tensor, "token d_model"]
    final_residual: Float[Tensor, "token d_model"]

    def iterate_logits(self) -> Iterator[tuple[Int[Tensor, " token"], Float[Tensor, "token vocab"]]]:
        """Yield the pair indices and the logit contributions of each chunk of tokens, on the CPU."""
        chunks = (tensor.split(LOGIT_CHUNK_SIZE) for tensor in (self.pair_indices, self.normed, self.final_residual))
        for pair_indices, normed, final_residual in zip(*chunks, strict=True):
            logits = self.direct_path.apply_unembedding(normed)
            if self.direct_path.logit_cap is not None:
                logits = logits * self.direct_path.compute_cap_factors(final_residual)
            yield pair_indices, logits.cpu()

    def compute_mean_logits(self) -> Float[Tensor, " vocab"]:
        """Compute the contribution to each logit, averaged over pairs, on the CPU."""
        if self.direct_path.logit_cap is None:
            total = self.direct_path.apply_unembedding(self.normed.sum(0, keepdim=True))[0].cpu()
        else:
            total = torch.stack([logits.sum(0) for _, logits in self.iterate_logits()]).sum(0)
        return total / len(self.pair_indices.unique())


@torch.no_grad()
def record_direct_outputs(
    runner: TaskRunner,
    direct_path: DirectPath,
    component: Component,
    position: str,
    edited_task: EditedTask | None = None,
) -> DirectOutputs:
    """Record the output of `component` and the final residual at each token of `position` in the clean prompts.

    If `edited_task` is set, the prompts run under its edits.
    """
    edited_task = edited_task or EditedTask(runner, ParsedEdits())
    weights = compute_position_weights(runner, "clean", [position])[:, 0]
    norm_input_site = direct_path.get_norm_input_site(component)
    hook_sites = [
        site for site in (direct_path.final_site, norm_input_site, get_hook_site(component)) if site is not None
    ]
    token_pair_indices = []
    normed_outputs = []
    final_residuals = []
    norm_input = None
    for pair_indices, _, hook_site, values in edited_task.iterate_activations(hook_sites, clean_only=True):
        rows, token_indices = weights[pair_indices].nonzero().T
        token_values = values[rows, token_indices]
        if hook_site == direct_path.final_site:
            final_residuals.append(token_values)
        elif hook_site == norm_input_site:
            norm_input = token_values
        else:
            output = direct_path.compute_component_output(component, token_values, norm_input)
            output = direct_path.apply_final_norm(output[:, None], final_residuals[-1])[:, 0]
            normed_outputs.append(weights[pair_indices][rows, token_indices, None].to(output) * output)
            token_pair_indices.append(torch.tensor(pair_indices)[rows])
    return DirectOutputs(
        direct_path, torch.cat(token_pair_indices), torch.cat(normed_outputs), torch.cat(final_residuals)
    )
