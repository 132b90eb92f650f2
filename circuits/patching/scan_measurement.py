"""Reads one component's activations for a scan, and measures its input, output and ablation at selected tokens."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from ..components import Component
from ..engine import (
    CorpusMeans,
    DirectPath,
    HookFn,
    HookSite,
    PackedIndex,
    SequenceRunner,
    UnsupportedOperationError,
    get_hook_site,
    upcast,
)
from ..nn.norm import compute_contribution
from ..prompts.text_windows import TextWindow
from ..prompts.tokenization import Ids, Tokenizer
from .scan_example import AttentionSource, ScanExample

TOP_TOKEN_COUNT = 3  # the number of promoted tokens, and of suppressed tokens, that an example stores
_COMMON_COLUMN_COUNTS = (2, 2 * TOP_TOKEN_COUNT, 2 * TOP_TOKEN_COUNT)  # losses, token ids and their direct logits


class ScannedToken(NamedTuple):
    """The token at `position` of `window`, and the scalar activations of the window up to it."""

    window: TextWindow
    position: int
    activations: tuple[float, ...]

    @property
    def prompt(self) -> Ids:
        return self.window.ids[: self.position + 1]

    @property
    def next_id(self) -> int:
        next_id = (*self.window.ids, self.window.next_id)[self.position + 1]
        assert next_id is not None
        return next_id


class ComponentReader:
    """Extracts a head, neuron or feature from the activation at its hook site, and measures it at single tokens."""

    def __init__(self, runner: SequenceRunner, component: Component) -> None:
        runner.dimensions.check_members([component])
        self.runner = runner
        self.component = component
        self.hook_site = get_hook_site(component)
        self._is_head = component.site == "head"
        self._pattern_site = HookSite("pattern", component.layer)
        self._value_site = HookSite("v", component.layer)
        runner.runtime.check_sites([component.site, "pattern", "v"] if self._is_head else [component.site])
        if self._is_head:
            try:
                self._projection = runner.runtime.output_projections[component.layer]
            except UnsupportedOperationError:
                raise UnsupportedOperationError(
                    f"The output weights of {component} cannot be read, so its output has no norm to rank by. "
                    "Load the model without quantisation."
                ) from None
        self._direct_path = DirectPath(runner.runtime)
        self._norm_input_site = self._direct_path.get_norm_input_site(component)
        self._tokenizer = Tokenizer(runner.model)
        vocabulary_ids = self._tokenizer.get_non_special_ids(runner.model.cfg.d_vocab)
        self._vocabulary_ids = torch.tensor(vocabulary_ids, device=runner.device)

    def select_vectors(self, activation: Float[Tensor, "token ..."]) -> Float[Tensor, "token d"]:
        """Return a head's z, or a neuron's or feature's activation with a width of 1, in at least float32."""
        return upcast(activation[:, self.component.index]).reshape(len(activation), -1)

    def compute_scalars(self, activation: Float[Tensor, "token ..."]) -> Float[Tensor, " token"]:
        """Return the norm of a head's output to the residual stream, or a neuron's or feature's signed activation."""
        if not self._is_head:
            return self.select_vectors(activation)[:, 0]
        return self._compute_output_norms(activation[:, None, self.component.index], activation)[:, 0]

    def get_stored_mean(self, means: CorpusMeans) -> Float[Tensor, " d"]:
        """Return the component's mean in `means`. Raise ValueError if `means` is incompatible or has no entry."""
        means.check_model(self.runner.dimensions)
        return self.select_vectors(means.get_mean(*self.hook_site)[None])[0]

    def check_measurable(self, window: TextWindow) -> None:
        """Measure the first token of `window`, so that an unsupported model raises an error before the scan."""
        self.measure_examples([ScannedToken(window, 0, (0.0,))], torch.zeros(1))

    def measure_examples(
        self, tokens: Sequence[ScannedToken], ablation_value: Float[Tensor, " d"]
    ) -> tuple[ScanExample, ...]:
        """Measure each of `tokens` without ablation, and with the component's activation set to `ablation_value`."""
        prompts = [token.prompt for token in tokens]
        next_ids = [token.next_id for token in tokens]
        max_length = max(map(len, prompts))

        def measure_chunk(chunk: list[int]) -> Tensor:
            chunk_prompts = [prompts[index] for index in chunk]
            return self._measure_rows(chunk_prompts, [next_ids[index] for index in chunk], ablation_value, max_length)

        hook_sites = [*self._recorded_sites, *self.runner.kv_cache_sites]
        cache_key = self.component, next_ids, ablation_value
        rows = self.runner.map_sequences(prompts, measure_chunk, "Ablating", cache_key, hook_sites=hook_sites)
        return tuple(map(self._build_example, tokens, rows, strict=True))

    @property
    def _recorded_sites(self) -> list[HookSite]:
        sites = [self.hook_site, self._direct_path.final_site, self._norm_input_site]
        sites += [self._pattern_site, self._value_site] if self._is_head else []
        return [site for site in sites if site is not None]

    def _measure_rows(
        self, prompts: Sequence[Ids], next_ids: Sequence[int], ablation_value: Float[Tensor, " d"], max_length: int
    ) -> Float[Tensor, "row column"]:
        """Return one row of measurements at the last token of each prompt, in the layout of `_build_example`."""
        device = self.runner.device
        last_indices = torch.tensor(list(map(len, prompts)), device=device).cumsum(0) - 1
        recorded: dict[Any, Tensor] = {}

        def build_recording_hook(hook_site: HookSite) -> HookFn:
            def record_activation(activation: Tensor, tokens: PackedIndex) -> Tensor:
                if hook_site == self._value_site:
                    recorded[hook_site] = tokens.pad(activation[:, self.component.index])
                else:
                    recorded[hook_site] = activation[last_indices]
                return activation

            return record_activation

        def ablate_component(activation: Tensor, tokens: PackedIndex) -> Tensor:
            ablated = activation.clone()
            ablated[:, self.component.index] = ablation_value.to(activation)
            return ablated

        hooks = {hook_site: [build_recording_hook(hook_site)] for hook_site in self._recorded_sites}
        readouts = self.runner.run_last_token_edit(prompts, hooks, self.hook_site, ablate_component)
        intact_logprobs, ablated_logprobs = (readout.logits.log_softmax(-1).to(device) for readout in readouts)
        logprob_changes = ablated_logprobs - intact_logprobs
        direct_logits = self._compute_direct_logits(recorded)
        vocabulary_logits = direct_logits[:, self._vocabulary_ids]
        top_indices = [vocabulary_logits.topk(TOP_TOKEN_COUNT, largest=largest).indices for largest in (True, False)]
        top_ids = self._vocabulary_ids[torch.cat(top_indices, 1)]
        target_ids = torch.tensor(next_ids, device=device)[:, None]
        columns = [
            -intact_logprobs.gather(1, target_ids),
            -logprob_changes.gather(1, target_ids),
            top_ids,
            direct_logits.gather(1, top_ids),
        ]
        if self._is_head:
            pattern = upcast(recorded[self._pattern_site][:, self.component.index])
            term_norms = pattern.abs() * self._compute_output_norms(
                recorded[self._value_site], recorded[self.hook_site]
            )
            source_positions = term_norms.argmax(1, keepdim=True)
            source_ids = _gather_token_ids(prompts, source_positions)
            fractions = term_norms / term_norms.sum(1, keepdim=True).clamp_min(1e-30)
            columns += [
                source_positions,
                pattern.gather(1, source_positions),
                direct_logits.gather(1, source_ids),
                logprob_changes.gather(1, source_ids),
                F.pad(fractions, (0, max_length - fractions.shape[1])),
            ]
        return torch.cat([column.cpu().double() for column in columns], 1)

    def _build_example(self, token: ScannedToken, row: Float[Tensor, " column"]) -> ScanExample:
        """Convert a `row` of `_measure_rows` to the example for `token`."""
        column_counts = (*_COMMON_COLUMN_COUNTS, len(row) - sum(_COMMON_COLUMN_COUNTS))
        (loss, loss_change), top_ids, top_logits, source_columns = (part.tolist() for part in row.split(column_counts))
        ids = (*token.prompt, token.next_id)
        names = self._tokenizer.decode_tokens(ids)
        top_tokens = list(zip(self._tokenizer.decode_tokens(list(map(int, top_ids))), top_logits, strict=True))
        source = None
        if self._is_head:
            position, attention, logit, logprob_change, *fractions = source_columns
            source = AttentionSource(
                position=int(position),
                token=names[int(position)],
                is_bos=position == 0 and ids[0] == self._tokenizer.bos_id,
                attention=attention,
                logit=logit,
                logprob_change=logprob_change,
                fractions=tuple(fractions[: len(token.prompt)]),
            )
        return ScanExample(
            document=token.window.document_index,
            offset=token.window.offset,
            token_ids=ids,
            token_texts=_decode_display_texts(self._tokenizer, ids),
            token=names[-2],
            next_token=names[-1],
            activations=token.activations,
            loss=loss,
            loss_change=loss_change,
            promoted=tuple(entry for entry in top_tokens[:TOP_TOKEN_COUNT] if entry[1] > 0),
            suppressed=tuple(entry for entry in top_tokens[TOP_TOKEN_COUNT:] if entry[1] < 0),
            source=source,
        )

    def _compute_output_norms(
        self, vectors: Float[Tensor, "token key d_head"], z: Float[Tensor, "token head d_head"]
    ) -> Float[Tensor, "token key"]:
        """Project `vectors` through the head's W_O and any post-norm (frozen at `z`), and return their L2 norms."""
        layer_projection = self._projection
        projection = layer_projection.projection
        heads = torch.tensor([self.component.index], device=vectors.device)
        outputs = projection.project_head_outputs(vectors.flatten(0, 1)[:, None], heads, layer_projection.n_heads)
        outputs = outputs.reshape(*vectors.shape[:2], -1)
        total = projection(z.flatten(1))[:, None] if layer_projection.couples_heads else outputs
        return upcast(compute_contribution(layer_projection.post_norm, outputs, total)).norm(dim=-1)

    def _compute_direct_logits(self, recorded: dict[Any, Tensor]) -> Float[Tensor, "row vocab"]:
        """Return the component's direct contribution to each logit, minus its mean over the non-special tokens."""
        direct_path = self._direct_path
        final_residual = recorded[direct_path.final_site]
        norm_input = recorded.get(self._norm_input_site)
        output = direct_path.compute_component_output(self.component, recorded[self.hook_site], norm_input)
        logits = direct_path.apply_unembedding(direct_path.apply_final_norm(output[:, None], final_residual)[:, 0])
        if direct_path.logit_cap is not None:
            logits = logits * direct_path.compute_cap_factors(final_residual)
        return logits - logits[:, self._vocabulary_ids].mean(1, keepdim=True)


def _gather_token_ids(prompts: Sequence[Ids], positions: Int[Tensor, "row 1"]) -> Int[Tensor, "row 1"]:
    ids = [[prompt[position]] for prompt, (position,) in zip(prompts, positions.tolist(), strict=True)]
    return torch.tensor(ids, device=positions.device)


def _decode_display_texts(tokenizer: Tokenizer, ids: Ids) -> tuple[str, ...]:
    """Return the text of each of `ids`, with the leading space that SentencePiece drops from a single token."""
    texts = tokenizer.decode_incrementally(ids)
    spaced_texts = (
        f" {text}" if tokenizer.decode_text(id_pair) == f"{previous_text} {text}" else text
        for id_pair, (previous_text, text) in zip(pairwise(ids), pairwise(texts), strict=True)
    )
    return texts[0], *spaced_texts
