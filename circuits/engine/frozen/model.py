"""Builds the frozen model of one prompt.

1. Run the prompt once, and record each layer's residual, attention pattern and MLP activations.
2. Freeze the attention patterns, gates and norm scales at their recorded values (`blocks.py`).
3. Decompose each MLP's output into neurons, or into a transcoder's features and its error (`units.py`).
4. Propagate all input-independent terms once, to compute each target's bias. These terms are the bias parameters,
   the learned position embeddings, and the MLP outputs at a BOS token.

The frozen model reproduces the recorded activations, and each target's input is affine in the sources' vectors.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from ... import config
from ...model_dimensions import ModelDimensions
from ...models.introspection import FastPathUnavailableError, UnsupportedOperationError
from ...nn.functional import upcast
from ...nn.mlp import MLP
from ...nn.sequence_batch import PackedIndex, SequenceBatch
from ..features.binding import bind_dictionaries, get_input_norm
from ..features.cross_layer import CrossLayerTranscoder
from ..features.dictionary import BoundDictionary
from ..forward_plan import CacheView, ForwardPlan, HookFn, HookSite
from ..memory import MAX_CPU_PASS_TOKENS, check_free_memory
from ..sequence_runner import SequenceRunner, build_recording_hook
from .blocks import FrozenAttention, FrozenBlock, FrozenBlocks, Gradients, Sources, Targets
from .maps import Composition, freeze_norm
from .units import CODER_BATCH_SIZE, FeatureLayer, NeuronLayer, UnitIds, UnitLayer


class FrozenModel:
    """The model linearised at the prompt `token_ids`. Gradient mode and inference mode must both be disabled.

    Args:
        model: A model that the fast backend supports, with softmax attention in all layers.
        token_ids: The prompt.
        dictionaries: Transcoders by MLP name, a `CrossLayerTranscoder`, or None. Other MLPs use their neurons.
        has_bos: Whether the first token is BOS. Its MLP outputs are then part of the bias.

    Attributes:
        unit_layers: The units of each layer that has an MLP.
        embeddings: The token embeddings, with one source per position.
        errors: The reconstruction errors of each layer that has a transcoder.
        unit_totals: The sum of all units' vectors at each position and write point.
        error_fractions: The squared norm of each layer's errors, divided by that of its MLP outputs.
        logits: The original model's logits at the last position.
    """

    def __init__(self, model: Any, token_ids: Sequence[int], dictionaries: Any, has_bos: bool) -> None:
        dimensions = ModelDimensions.from_model(model)
        transcoders = _bind_transcoders(model, dimensions, dictionaries)
        _check_layers(dimensions, transcoders)
        with config.settings(hooks=False):
            self.runner = SequenceRunner.from_model(model, [token_ids])
        try:
            self.network = self.runner.runtime.backend.get_network()
        except FastPathUnavailableError:
            raise UnsupportedOperationError(
                f"An attribution graph needs the fast path, but this model runs through "
                f"{self.runner.runtime.description}. Use a supported family without hooks, or use attribute."
            ) from None
        self.token_ids = tuple(token_ids)
        self._ids = torch.tensor(token_ids, device=self.runner.device)
        self._positions = torch.arange(len(token_ids), device=self.runner.device)
        self._first_position = int(has_bos)
        recorded, self.logits = self._record_activations(transcoders)
        self._kv_cache = {hook_site: recorded.pop(hook_site)[None] for hook_site in self.runner.kv_cache_sites}
        self._activations: dict[Any, Tensor] = {hook_site: upcast(value) for hook_site, value in recorded.items()}
        self.unit_layers = {
            layer: self._build_unit_layer(layer, transcoders.get(layer))
            for layer, block in enumerate(self.network.blocks)
            if block.mlp is not None
        }
        feature_layers = [units for units in self.unit_layers.values() if isinstance(units, FeatureLayer)]
        check_free_memory(
            sum(units.output_bytes for units in feature_layers),
            f"An attribution graph over {sum(map(len, feature_layers)):,} active features",
            self.runner.device,
            "Shorten the prompt, or use sparser transcoders.",
        )
        self.blocks = FrozenBlocks(tuple(map(self._freeze_block, range(dimensions.n_layers))), self.network.is_parallel)
        self.embeddings = self._build_embeddings()
        self.errors: dict[int, Sources] = {}
        self.error_fractions: dict[int, float] = {}
        self.unit_totals, biases = self._decompose_mlp_outputs()
        self._bias_inputs = self.blocks.propagate_biases(Sources(0, self._positions.cpu(), biases))
        self._final_resid = self._activations["resid", dimensions.n_layers][-1:]
        del self._activations

    def build_logit_target(self, token_id: int, versus_id: int | None) -> Targets:
        """Return the logit of `token_id` before any soft cap, minus that of `versus_id` or else the mean logit."""
        resid, position = self._final_resid, self._positions[:1]
        weights, bias = self._get_logit_weights(token_id, versus_id)
        norm = Composition(tuple(freeze_norm(f, resid) for f in (self.network.final_norm, self.network.logit_scale)))
        value, offset = (norm.apply(x, position, with_bias=True) @ weights + bias for x in (resid, 0 * resid))
        directions = norm.apply_transposed(weights[None], position)
        positions = torch.tensor([len(self.token_ids) - 1])
        return Targets(len(self.network.blocks), positions, directions, offset, value, torch.ones_like(value))

    def split_units(self, layer: int, units: UnitIds, source_count: int) -> Iterator[UnitIds]:
        """Split `units` of `layer` into chunks whose backward pass and `source_count` edge weights fit the budget."""
        dimensions, budget, length = self.runner.dimensions, self.runner.budget, len(self.token_ids)
        row_elements = (2 * layer + 12) * dimensions.d_model + dimensions.d_mlp
        chunk_size = budget.size // (self._final_resid.itemsize * (length * row_elements + source_count))
        if self.runner.device.type == "cpu":
            chunk_size = min(chunk_size, MAX_CPU_PASS_TOKENS // length)
        return iter(units.split(budget.clamp_batch_size(min(chunk_size, CODER_BATCH_SIZE))) if len(units) else ())

    def backpropagate(self, targets: Targets) -> Gradients:
        """Compute the gradients of the inputs of `targets`."""
        return self.blocks.backpropagate(targets)

    def backpropagate_through_units(self, logit: Targets) -> Gradients:
        """Compute the gradient of `logit` along all paths, including those through each linearised unit."""

        def backpropagate_mlp(layer: int, gradients: Gradients) -> Tensor | float:
            units = self.unit_layers.get(layer)
            return units.backpropagate(units.compute_edges(gradients)[0]) if units else 0.0

        return self.blocks.backpropagate(logit, backpropagate_mlp=backpropagate_mlp)

    def compute_bias_edges(self, targets: Targets) -> Float[Tensor, " target"]:
        """Return the input that each of `targets` would have if no source wrote to the residual stream."""
        return targets.biases + (self._bias_inputs[targets.layer][targets.positions] * targets.directions).sum(1)

    def measure_ablations(
        self, ablations: Sequence[tuple[int, int]], token_id: int, versus_id: int | None
    ) -> Float[Tensor, " item"]:
        """Return the decrease in the original model's target logit when each `(layer, unit)` is ablated alone."""
        weights, _ = self._get_logit_weights(token_id, versus_id)
        runner, final_site = self.runner, HookSite("resid", len(self.network.blocks))

        def compute_logits(chunk: Sequence[int]) -> Tensor:
            """Recompute each row from its ablated token. Earlier tokens supply their cached keys and values."""
            final_resids: list[Tensor] = []
            hooks: dict[HookSite, list[HookFn]] = {final_site: [build_recording_hook(final_resids)]}
            batch = SequenceBatch.from_sequences([self.token_ids] * len(chunk), runner.device)
            starts = batch.output_start.clone()
            for row, index in enumerate(chunk):
                if index == len(ablations):  # the unablated run
                    continue
                layer, unit = ablations[index]
                unit_layer = self.unit_layers[layer]
                starts[row] = position = int(unit_layer.positions[unit])
                for offset, vector in enumerate(unit_layer.compute_outputs(torch.tensor([unit]))[0]):
                    hook_site = HookSite(unit_layer.output_site, layer + offset)
                    hooks.setdefault(hook_site, []).append(partial(_subtract_vector, row, position, vector))
            batch = replace(batch, active_start=starts)
            base_cache = CacheView(self._kv_cache, self._ids.new_zeros(len(chunk)))
            runner.runtime.backend.run(batch, ForwardPlan(hooks, base_cache))
            resid = upcast(final_resids[0][batch.output_indices])
            norm = freeze_norm(self.network.final_norm, resid)  # its scales are those of these ablated runs
            rows = torch.arange(len(chunk), device=resid.device)
            return self.network.logit_scale(norm.apply(resid, rows, with_bias=True)) @ weights

        sequences = [self.token_ids] * (len(ablations) + 1)
        logits = self.runner.map_sequences(sequences, compute_logits, "Ablating", (ablations, token_id, versus_id))
        return logits[-1] - logits[:-1]

    def _get_logit_weights(self, token_id: int, versus_id: int | None) -> tuple[Tensor, Tensor | float]:
        """Return the unembedding weights and bias of the target logit."""
        like = self._final_resid

        def subtract_baseline(table: Tensor) -> Tensor:
            baseline = table.mean(0, dtype=like.dtype) if versus_id is None else table[versus_id]
            return table[token_id].to(like) - baseline.to(like)

        unembed = self.network.unembed
        return subtract_baseline(unembed.weight), 0.0 if unembed.bias is None else subtract_baseline(unembed.bias)

    def _record_activations(self, transcoders: dict[int, BoundDictionary]) -> tuple[dict[HookSite, Tensor], Tensor]:
        """Return the required activations by hook site, and the logits."""
        hook_sites = [HookSite("resid", len(self.network.blocks)), *self.runner.kv_cache_sites]
        for layer, block in enumerate(self.network.blocks):
            sites = ["resid", "pattern", "attn_unnormed", "attn"]
            if block.mlp is not None:
                sites += ["mlp_unnormed", "mlp"] if layer in transcoders else ["neuron", "mlp_unnormed", "mlp"]
            hook_sites += [HookSite(site, layer) for site in sites]
        recorded: dict[HookSite, list[Tensor]] = {hook_site: [] for hook_site in hook_sites}
        hooks = {hook_site: [build_recording_hook(values)] for hook_site, values in recorded.items()}
        logits = self.runner.run_forward([self.token_ids], hooks).logits[0]
        if not logits.isfinite().all():
            raise ValueError('The model\'s logits on this prompt are not finite. Load it with dtype="float32".')
        return {hook_site: values[0] for hook_site, values in recorded.items()}, logits

    def _get_mlp_input(self, layer: int) -> Float[Tensor, "pos d_model"]:
        resid = self._activations["resid", layer]
        return resid if self.network.is_parallel else resid + self._activations["attn", layer]

    def _build_unit_layer(self, layer: int, transcoder: BoundDictionary | None) -> UnitLayer:
        mlp: Any = self.network.blocks[layer].mlp
        resid = self._get_mlp_input(layer)
        output_norm = freeze_norm(mlp.post_norm, self._activations["mlp_unnormed", layer])
        is_included = self._positions >= self._first_position
        if transcoder is None:
            assert isinstance(mlp, MLP)
            return NeuronLayer(
                mlp, layer, resid, output_norm, self._activations["neuron", layer] * is_included[:, None]
            )
        is_included &= ~torch.isin(self._ids, self._ids.new_tensor(transcoder.excluded_ids))
        input_norm = get_input_norm(self.runner.model, layer, transcoder)
        return FeatureLayer(transcoder, layer, resid, input_norm, output_norm, is_included)

    def _freeze_block(self, layer: int) -> FrozenBlock:
        block: Any = self.network.blocks[layer]
        activations = (self._activations[site, layer] for site in ("resid", "pattern", "attn_unnormed"))
        attention = FrozenAttention.from_activations(block.attention, layer, *activations)
        skip = self.unit_layers[layer].skip if layer in self.unit_layers else None
        return FrozenBlock(attention, skip, 1.0 if block.output_scale is None else float(block.output_scale))

    def _build_embeddings(self) -> Sources:
        """Return the token embeddings. They include any per-layer embeddings, whose gates are frozen."""
        network = self.network
        embeddings = replace(network, position_embeddings=None).embed_tokens(self._ids, self._positions)
        vectors = [embeddings]
        if network.layer_embeddings is not None:
            layer_embeddings = network.layer_embeddings(self._ids, embeddings)
            for layer, block in enumerate(network.blocks):
                assert block.embedding_branch is not None
                resid, attn, mlp = (self._activations[site, layer] for site in ("resid", "attn", "mlp"))
                vectors.append(block.embedding_branch((resid + attn + mlp).to(embeddings), layer_embeddings[:, layer]))
        return Sources(0, self._positions.cpu(), upcast(torch.stack(vectors, 1)))

    def _decompose_mlp_outputs(self) -> tuple[Float[Tensor, "pos site d_model"], Float[Tensor, "pos site d_model"]]:
        """Set `errors` and `error_fractions`, and return the units' total and the bias at each write point."""
        resid, start = self._activations["resid", 0], self._first_position
        totals = resid.new_zeros(len(resid), len(self.network.blocks) + 1, resid.shape[1])
        biases = torch.zeros_like(totals)
        if self.network.position_embeddings is not None:
            biases[:, 0] = self.network.position_embeddings[: len(resid)].to(resid)
        for layer, units in self.unit_layers.items():
            point, output = layer + 1, self._activations["mlp", layer]
            layer_totals, biases[:, point] = units.sum_outputs()
            totals[:, point : point + layer_totals.shape[1]] += layer_totals
            error = output - totals[:, point] - biases[:, point]
            if units.skip is not None:
                error -= units.skip.apply(self._get_mlp_input(layer), self._positions, with_bias=True)
            biases[:start, point] += error[:start]
            if isinstance(units, FeatureLayer):
                self.errors[layer] = Sources(point, self._positions[start:].cpu(), error[start:, None])
                self.error_fractions[layer] = float(error[start:].square().sum() / output[start:].square().sum())
        return totals, biases


def _subtract_vector(row: int, position: int, vector: Tensor, value: Tensor, tokens: PackedIndex) -> Tensor:
    is_ablated = (tokens.row == row) & (tokens.pos == position)
    return (value - is_ablated[:, None] * vector).to(value.dtype)


def _bind_transcoders(model: Any, dimensions: ModelDimensions, dictionaries: Any) -> dict[int, BoundDictionary]:
    """Validate the `dictionaries` argument, and return the transcoder of each layer that has one."""
    if dictionaries is None:
        return {}
    if isinstance(dictionaries, CrossLayerTranscoder):
        return dictionaries.split_layers(dimensions)
    bound_dictionaries, _ = bind_dictionaries(dictionaries, dimensions, next(model.parameters()), model)
    for host, dictionary in bound_dictionaries.items():
        if dictionary.reads is None:
            raise ValueError(
                f"The dictionary for {host} is an autoencoder, but an attribution graph needs transcoders. Declare a "
                f'transcoder\'s input, as in {{"m0": Dictionary(coder, reads="mlp_in")}}, or omit dictionaries.'
            )
    return {host.layer: dictionary for host, dictionary in bound_dictionaries.items()}


def _check_layers(dimensions: ModelDimensions, transcoders: dict[int, BoundDictionary]) -> None:
    """Raise `UnsupportedOperationError` for a layer without an attention pattern, or without neurons or features."""
    if dimensions.linear_layers:
        raise UnsupportedOperationError(
            f"Layer {min(dimensions.linear_layers)} has linear attention, but an attribution graph needs an attention "
            "pattern to freeze in each layer. Use attribute for this model."
        )
    if dimensions.n_experts and (layers := set(range(dimensions.n_layers)) - transcoders.keys()):
        raise UnsupportedOperationError(
            f"The model is a mixture of experts, so each MLP needs a transcoder, but m{min(layers)} has none. "
            "Pass one for each layer in dictionaries."
        )
