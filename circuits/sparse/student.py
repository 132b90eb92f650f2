"""Defines the trainable decoder: a frozen `Network` with adapters and relaxed gates, over `[row, pos]` batches.

The fast path packs tokens and skips computation that an intervention cannot affect, so its shapes vary. This decoder
computes all tokens of a rectangular batch, so that one compiled graph serves all blocks and all steps.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from ..nn.attention_gate import RAMP_WIDTH, AttentionGate, Pattern, compute_margin
from ..nn.network import Attention, Block, LinearAttention, Network, TensorFn, apply_soft_cap, repeat_kv
from .adapters import (
    GATE_TENSOR_NAMES,
    Adapter,
    attach_adapter,
    convert_to_mixed_precision,
    couple_value_biases,
    create_adapter,
    project_value_bias,
)
from .soft_gates import GateNoise, relax_ramp_gate, sample_step_gate
from .training_config import TrainingConfig

Residual = Float[Tensor, "row pos d_model"]
HeadOutputs = Float[Tensor, "row pos head d_head"]
Densities = Float[Tensor, "row head"]


class GateInputs(NamedTuple):
    """The inputs of one layer's relaxed gate."""

    temperature: Tensor
    penalty_mask: Tensor  # [row, query]
    uniform: Tensor | None  # [row, head, query, key], for step gates only


class HeadPatch(NamedTuple):
    """A patch that replaces each head's output with `keep_mask * output + (1 - keep_mask) * source`."""

    keep_masks: list[Tensor]  # [row, head] for each attention layer
    sources: list[Tensor]  # [row, pos, head, d_head] for each attention layer


@dataclass(frozen=True)
class DecoderOutput:
    """The output of `Decoder.forward`. The densities are None for a decoder without gates."""

    resid: Residual
    head_outputs: list[Tensor]  # z of each attention layer
    expected_densities: Float[Tensor, "row head"] | None  # differentiable, over the queries in the penalty mask
    densities: Float[Tensor, "row head"] | None  # of the deterministic gates, over all queries


class DecoderBlock(nn.Module):
    """One transformer block with a relaxed attention gate.

    Args:
        block: The block with its adapter attached.
        dense_network: The unadapted network, in its original precision.
        layer: The index of the block.
        tensors: The block's parameters, keyed by names such as `q.up` and `threshold`. `block` shares them.
        gate: The gate type, or None for ungated attention.
        ramp_width: The width of a ramp gate.
    """

    def __init__(
        self, block: Block, dense_network: Network, layer: int, tensors: Adapter, gate: str | None, ramp_width: float
    ) -> None:
        super().__init__()
        self.attention = block.attention
        self.mlp = block.mlp
        self.is_parallel = dense_network.is_parallel
        self.head_count = dense_network.dimensions.n_heads
        self.gate = gate if isinstance(block.attention, Attention) else None
        self.ramp_width = ramp_width
        self.tensors = nn.ParameterDict({name.replace(".", "_"): tensor for name, tensor in tensors.items()})
        dense_attention: Any = dense_network.blocks[layer].attention
        self.coupling_weight = dense_attention.out.matrix if {"v.bias", "out.bias"} <= tensors.keys() else None

    def forward(
        self,
        resid: Residual,
        apply_rotary: TensorFn | None,
        gate_inputs: GateInputs | None,
        keep_mask: Tensor | None = None,
        source: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
        """Return the updated `resid`, the unpatched head outputs, and the expected and actual density of each head."""
        attention = self.attention
        flat_resid = resid.flatten(0, 1)
        z = expected_density = density = None
        if isinstance(attention, LinearAttention):
            update = attention(attention.norm(resid)).flatten(0, 1)
        else:
            z, expected_density, density = self._compute_attention(attention, resid, apply_rotary, gate_inputs)
            patched_z = z
            if keep_mask is not None and source is not None:
                patched_z = source + keep_mask[:, None, :, None] * (z - source)
            update = attention.out(patched_z.flatten(2).flatten(0, 1))
            if self.coupling_weight is not None:  # see `couple_value_biases`
                update = update - project_value_bias(self.coupling_weight, self.tensors["v_bias"], attention.d_head)
            update = attention.post_norm(update.to(resid.dtype))
        output = flat_resid + update
        if self.mlp is not None:
            output = output + self.mlp(flat_resid if self.is_parallel else output)
        return output.view_as(resid), z, expected_density, density

    def _compute_attention(
        self, attention: Attention, resid: Residual, apply_rotary: TensorFn | None, gate_inputs: GateInputs | None
    ) -> tuple[HeadOutputs, Densities | None, Densities | None]:
        """Return the head outputs for `resid`, and their expected and actual densities if the block is gated."""
        row_count, length, _ = resid.shape
        dtype = attention.out.weight.dtype
        normalized = attention.norm(resid.flatten(0, 1))
        inputs = normalized.to(dtype)
        q, k, v = (
            attention.apply_qkv_norm(site, projection(inputs).unflatten(1, (-1, attention.d_head)))
            for site, projection in (("q", attention.q), ("k", attention.k), ("v", attention.v))
        )
        if attention.clip_qkv is not None:
            q, k, v = (x.clamp(-attention.clip_qkv, attention.clip_qkv) for x in (q, k, v))
        if apply_rotary is not None:
            q, k = apply_rotary(q), apply_rotary(k)
        q, k, v = (repeat_kv(x, self.head_count).unflatten(0, (row_count, length)).transpose(1, 2) for x in (q, k, v))
        expected_density = density = None
        if all(option is None for option in (self.gate, attention.soft_cap, attention.sinks, attention.sliding_window)):
            z = F.scaled_dot_product_attention(
                q.to(dtype), k.to(dtype), v.to(dtype), is_causal=True, scale=attention.scale
            )
        else:
            positions = torch.arange(length, device=resid.device)
            distance = positions[:, None] - positions
            mask = ((distance >= 0) & (distance < (attention.sliding_window or length)))[None, None]
            scores = apply_soft_cap(q @ k.mT * attention.scale, attention.soft_cap).masked_fill(~mask, -torch.inf)
            pattern = attention.compute_pattern(scores, None)
            if self.gate is not None and gate_inputs is not None:
                pattern, expected_density, density = self._apply_gate(self.gate, scores, pattern, mask, gate_inputs)
            z = pattern.to(dtype) @ v.to(dtype)
        z = z.transpose(1, 2).contiguous()
        if attention.output_gate is not None:
            z = z * attention.output_gate(normalized).view_as(z).sigmoid()
        return z, expected_density, density

    def _apply_gate(
        self,
        gate: str,
        scores: Pattern,
        pattern: Pattern,
        attention_mask: Bool[Tensor, "1 1 query key"],
        inputs: GateInputs,
    ) -> tuple[Pattern, Densities, Densities]:
        """Return `pattern` multiplied by the relaxed `gate`, and the expected and actual density of each head."""
        margin = compute_margin(gate, scores, pattern, attention_mask, self.tensors["threshold"], self.tensors["first"])
        open_probability = torch.sigmoid(margin / inputs.temperature)
        edge_mask = attention_mask & inputs.penalty_mask[:, None, :, None]
        expected_density = (open_probability * edge_mask).sum((2, 3)) / edge_mask.sum((2, 3))
        length = scores.shape[2]
        density = ((margin > 0) & attention_mask).sum((2, 3)) / (length * (length + 1) / 2)
        if inputs.uniform is None:
            return pattern * relax_ramp_gate(margin, self.ramp_width), expected_density, density
        return pattern * sample_step_gate(open_probability, inputs.uniform), expected_density, density


class Decoder(nn.Module):
    """The blocks of a network in mixed precision, as either the student or the teacher.

    Args:
        dense_network: The unadapted network, in its original precision.
        frozen_network: `convert_to_mixed_precision(dense_network)`, which the teacher and the student share.
        adapter: The initial parameters. It is empty for the teacher.
        gate: The gate type, or None for ungated attention.
        ramp_width: The width of a ramp gate.
        compiled: Whether to run the blocks through `torch.compile`.
    """

    def __init__(
        self,
        dense_network: Network,
        frozen_network: Network,
        adapter: Adapter,
        gate: str | None = None,
        ramp_width: float = RAMP_WIDTH,
        compiled: bool = False,
    ) -> None:
        super().__init__()
        self.network = dense_network
        self.frozen_network = frozen_network
        self.gate = gate
        self.ramp_width = ramp_width
        self.device = dense_network.unembed.weight.device
        self.compiled = compiled
        self.adapter: Adapter = {name: nn.Parameter(tensor) for name, tensor in adapter.items()}
        self.blocks = nn.ModuleList()
        for layer, block in enumerate(attach_adapter(frozen_network, self.adapter).blocks):
            prefix = f"{layer}."
            tensors = {key.removeprefix(prefix): value for key, value in self.adapter.items() if key.startswith(prefix)}
            self.blocks.append(DecoderBlock(block, dense_network, layer, tensors, gate, ramp_width))

    def forward(
        self,
        ids: Int[Tensor, "row pos"],
        noise: GateNoise | None = None,
        penalty_mask: Bool[Tensor, "row pos"] | None = None,
        patch: HeadPatch | None = None,
        eager: bool = False,
    ) -> DecoderOutput:
        """Run the embedding and all blocks on `ids`.

        Args:
            ids: The token ids, on the decoder's device.
            noise: The temperature and the noise of the gates. A gated decoder requires it.
            penalty_mask: The queries that count toward the expected densities. The default is all queries.
            patch: An optional patch of the head outputs.
            eager: Whether to bypass the compiled blocks.
        """
        row_count, length = ids.shape
        positions = torch.arange(length, device=self.device).repeat(row_count)
        resid = self.network.embed_tokens(ids.flatten(), positions).unflatten(0, ids.shape)
        run_block = _compile_block() if self.compiled and not eager else _run_block
        if run_block is not _run_block and self.adapter:
            resid.requires_grad_()  # as in later blocks, so that the first block reuses their compiled graph
        if penalty_mask is None:
            penalty_mask = torch.ones_like(ids, dtype=torch.bool)
        generator = noise.create_generator() if noise is not None and self.gate in ("weight", "score") else None
        rotations: dict[Any, TensorFn | None] = {None: None}
        head_outputs: list[Tensor] = []
        expected_densities = []
        densities = []
        block: Any
        for block in self.blocks:
            rotary = getattr(block.attention, "rotary", None)
            if rotary is not None and rotary not in rotations:
                rotations[rotary] = rotary.build_rotation(positions, length)
            gate_inputs = None
            if block.gate is not None:
                assert noise is not None
                uniform = None if generator is None else noise.sample_uniform_noise(generator, block.head_count, length)
                gate_inputs = GateInputs(noise.temperature, penalty_mask, uniform)
            layer_patch = []
            if patch is not None and isinstance(block.attention, Attention):
                layer_patch = [tensors[len(head_outputs)] for tensors in patch]
            resid, z, expected_density, density = run_block(block, resid, rotations[rotary], gate_inputs, *layer_patch)
            if z is not None:
                head_outputs.append(z)
            if density is not None:
                expected_densities.append(expected_density)
                densities.append(density)
        if not densities:
            return DecoderOutput(resid, head_outputs, None, None)
        return DecoderOutput(resid, head_outputs, torch.cat(expected_densities, 1), torch.cat(densities, 1))

    def compute_hidden_states(self, resid: Residual) -> Residual:
        """Apply the final norm to `resid`, which gives the input of the unembedding."""
        return self.network.apply_final_norm(resid.flatten(0, 1)).view_as(resid)

    @torch.no_grad()
    def import_adapter(self, adapter: Adapter) -> None:
        """Set the parameters from `adapter`, a result of `export_adapter`."""
        device_adapter = {name: tensor.to(self.device, torch.float) for name, tensor in adapter.items()}
        uncoupled = couple_value_biases(self.network, device_adapter, inverse=True)
        for name, parameter in self.adapter.items():
            parameter.copy_(uncoupled[name])

    @torch.no_grad()
    def export_adapter(self) -> Adapter:
        """Return a copy of the parameters for saving and merging: on the CPU, with matrices in float16."""
        return {
            name: tensor.detach().to("cpu", torch.half if tensor.ndim > 1 else torch.float, copy=True)
            for name, tensor in couple_value_biases(self.network, self.adapter).items()
        }

    def export_network(self) -> Network:
        """Return a view of the decoder for the fast path, with the deterministic gates of a saved model."""
        network = attach_adapter(self.frozen_network, couple_value_biases(self.network, self.adapter))
        if (gate := self.gate) is None:
            return network

        def create_gate(layer: int) -> AttentionGate:
            bias, first_token_bias = (self.adapter[f"{layer}.{name}"] for name in GATE_TENSOR_NAMES)
            return AttentionGate(gate, bias, first_token_bias, self.ramp_width)

        return network.replace_gates(create_gate)


def create_teacher_and_student(network: Network, config: TrainingConfig, compiled: bool) -> tuple[Decoder, Decoder]:
    """Return a teacher and a student for the dense `network`.

    The student's adapter is initialized to the identity, and its gates initially close only the weakest edges.
    """
    frozen_network = convert_to_mixed_precision(network)
    device = network.unembed.weight.device
    adapter = create_adapter(network, config.rank, torch.Generator().manual_seed(config.seed))
    if config.gate is not None:
        half_width = config.ramp_width / 2
        initial_biases = {"ramp": (3 + half_width, -4 - half_width), "weight": (3.0, -4.0), "score": (2.0, 0.0)}
        for name, value in zip(GATE_TENSOR_NAMES, initial_biases[config.gate], strict=True):
            for layer in network.dimensions.get_layers_with_site("head"):
                adapter[f"{layer}.{name}"] = torch.full((network.dimensions.n_heads,), value, device=device)
    student = Decoder(network, frozen_network, adapter, config.gate, config.ramp_width, compiled)
    for name, parameter in student.adapter.items():
        # The biases of the score gate are constant, as in Draye et al.
        parameter.requires_grad_(config.gate != "score" or not name.endswith(GATE_TENSOR_NAMES))
    return Decoder(network, frozen_network, {}, compiled=compiled), student


def _run_block(block: DecoderBlock, *inputs: Any) -> Any:
    return block(*inputs)


@cache
def _compile_block() -> Callable[..., Any]:
    return torch.compile(_run_block, dynamic=False)
