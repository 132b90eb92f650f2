"""Validates the arguments of `explain_prediction`, and builds the graph."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch

from ..config import emit_warning
from ..config.validation import check_count, check_flag
from ..engine import FrozenModel, check_free_memory, enforce_full_precision
from ..model_dimensions import ModelDimensions
from ..prompts.pairs import Chat, convert_to_python_value
from ..prompts.tokenization import Tokenizer, append_space, encode_prompt
from ..results.provenance import Provenance
from .adjacency import Adjacency
from .assembly import build_adjacency
from .expansion import select_units
from .graph import AttributionGraph

MAX_ERROR_FRACTION = 0.5  # a transcoder with a larger relative squared error gets a note
# The largest difference between a node's input and its edges' sum, relative to the sum of their absolute values.
SUM_TOLERANCE = 1e-3
HALF_PRECISION_SUM_TOLERANCE = 0.1
MEMORY_REMEDY = "Lower max_nodes or max_edges, or shorten the prompt."


@enforce_full_precision
@torch.inference_mode(False)
@torch.no_grad()
def explain_prediction(
    model: Any,
    prompt: Any,
    target: str | int | None = None,
    *,
    dictionaries: Any = None,
    versus: str | int | None = None,
    max_nodes: int = 2048,
    max_edges: int = 250_000,
    bos: bool | str = "auto",
    chat: bool = False,
) -> AttributionGraph:
    """Decompose one next-token logit into an attribution graph over MLP neurons or transcoder features.

    Attention patterns and norm scales are frozen, so each edge is exact and linear, and a node's incoming edges sum to
    its input. The graph covers OV circuits but not QK circuits. `verify` tests it by ablation in the unfrozen model.

    Args:
        model: A model from `load_model`, of a family that the fast path supports.
        prompt: Text, token ids, or chat messages.
        target: The token to explain, as text or an id. The default is the model's top prediction, for
            which a trailing space stays in `prompt`.
        dictionaries: Transcoders by MLP, as in `{"m0": transcoder}`, or a `CrossLayerTranscoder`. An MLP without one
            contributes its neurons.
        versus: A token whose logit is subtracted from the target's. By default, the mean logit is subtracted.
        max_nodes: The number of neurons or features to expand, by influence. The others form the `remainder` node.
        max_edges: The number of edges to keep, by influence. The others are added to the edges from `remainder`.
        bos: Whether to prepend the BOS token. `"auto"` prepends it to text, if the model has one.
        chat: Whether to wrap a text `prompt` in a user turn of the chat template.

    Returns:
        The graph. Edge weights are in the units of their target's input, and in logits for the node `"logit"`.

    Raises:
        ValueError: If `target` is not one token, if the prompt exceeds the context, if the estimated memory is not
            free, if a dictionary is not a transcoder, or if the model has user hooks or linear attention.

    Example:
        >>> graph = circuits.explain_prediction(text_model, "w3 w4 w5", "w6")
        >>> incoming = graph.edges.query("target == 'logit'")["weight"].sum()
        >>> bool(abs(incoming - graph.logit) < 1e-4), round(float(graph.head_shares.sum()), 4)
        (True, 1.0)
    """
    check_count("max_nodes", max_nodes)
    check_count("max_edges", max_edges)
    check_flag("chat", chat)
    if bos != "auto":
        check_flag("bos", bos, 'It can also be "auto".')
    tokenizer = Tokenizer(model)
    dimensions = ModelDimensions.from_model(model)
    token_ids, target_id, versus_id = _encode_arguments(model, tokenizer, prompt, target, versus, bos, chat)
    _check_memory(model, dimensions, len(token_ids), max_nodes, max_edges, dictionaries is not None)

    frozen = FrozenModel(model, token_ids, dictionaries, has_bos=token_ids[0] == tokenizer.bos_id)
    if target_id is None:
        target_id = int(frozen.logits.argmax())
    if target_id == versus_id:
        raise ValueError(f"versus is {versus!r}, which is also the target token. Pass another token, or omit it.")
    logit = frozen.build_logit_target(target_id, versus_id)
    adjacency = build_adjacency(frozen, logit, *select_units(frozen, logit, max_nodes), max_edges)
    _check_sums(adjacency, frozen.runner.runtime.dtype)

    metric = "centred logit" if versus_id is None else "logit difference"
    provenance = Provenance.from_sequences(
        frozen.runner,
        "one prompt",
        [token_ids],
        "attribution graph",
        metric,
        seed=0,
        notes=_list_notes(frozen),
        max_nodes=max_nodes,
        max_edges=max_edges,
        transcoders=len(frozen.errors),
    )
    return AttributionGraph(
        adjacency=adjacency,
        prompt=tokenizer.decode_text(token_ids),
        tokens=tuple(tokenizer.decode_tokens(token_ids)),
        token_ids=token_ids,
        target=tokenizer.decode_tokens([target_id])[0],
        target_id=target_id,
        versus=None if versus_id is None else tokenizer.decode_tokens([versus_id])[0],
        versus_id=versus_id,
        probability=float(frozen.logits.softmax(0)[target_id]),
        active_unit_count=sum(map(len, frozen.unit_layers.values())),
        provenance=provenance,
        origin=(model, dictionaries),
    )


def _encode_arguments(
    model: Any, tokenizer: Tokenizer, prompt: Any, target: Any, versus: Any, bos: bool | str, chat: bool
) -> tuple[tuple[int, ...], int | None, int | None]:
    """Return the token ids of `prompt`, and the ids of `target` and `versus`, which may be None."""
    arguments = {"target": convert_to_python_value(target), "versus": convert_to_python_value(versus)}
    answers = {name: _parse_token(name, value) for name, value in arguments.items() if value is not None}
    encoded = encode_prompt(tokenizer, _parse_prompt(prompt), bos, chat, verbatim=not answers)
    if answers and encoded.text is not None:
        needs_space, answer_ids = tokenizer.encode_answers(encoded.text, list(answers.values()), insert_space=True)
        encoded = append_space(tokenizer, encoded) if needs_space else encoded
    else:
        answer_ids = [tokenizer.encode_text(value) if isinstance(value, str) else value for value in answers.values()]
    token_ids = {}
    for name, ids in zip(answers, answer_ids, strict=True):
        if len(ids) != 1:
            raise ValueError(
                f"{name} is {arguments[name]!r}, which has the {len(ids)} tokens {tokenizer.decode_tokens(ids)}, but a "
                "graph explains one token. Pass the first, or append the earlier ones to the prompt."
            )
        _check_token_ids(name, ids, model.cfg.d_vocab_out if model.cfg.d_vocab_out > 0 else model.cfg.d_vocab)
        token_ids[name] = ids[0]
    _check_token_ids("prompt", encoded.ids, model.cfg.d_vocab)
    if len(encoded.ids) > model.cfg.n_ctx:
        raise ValueError(
            f"The prompt has {len(encoded.ids):,} tokens, but the model's context is {model.cfg.n_ctx:,}. Shorten it."
        )
    if encoded.ids == (tokenizer.bos_id,):
        raise ValueError("The prompt is only the BOS token, but it must contain at least one other token.")
    return encoded.ids, token_ids.get("target"), token_ids.get("versus")


def _parse_prompt(prompt: Any) -> str | tuple[int, ...] | Chat:
    prompt = convert_to_python_value(prompt)
    if isinstance(prompt, str):
        return prompt
    if isinstance(prompt, Sequence) and prompt:
        if any(isinstance(item, Mapping) for item in prompt):
            return Chat.from_messages(prompt, "prompt")
        ids = list(map(convert_to_python_value, prompt[0] if len(prompt) == 1 and type(prompt[0]) is list else prompt))
        if ids and all(type(token_id) is int for token_id in ids):
            return tuple(ids)
    raise ValueError(f"prompt is {prompt!r:.60}, but it must be one text, one list of token ids, or chat messages.")


def _parse_token(name: str, value: Any) -> str | tuple[int, ...]:
    if isinstance(value, Integral) and not isinstance(value, bool):
        return (int(value),)
    if not isinstance(value, str) or not value:
        raise ValueError(f"{name} is {value!r:.60}, but it must be one token, as text or as an id.")
    return value


def _check_token_ids(name: str, ids: Sequence[int], vocabulary_size: int) -> None:
    if invalid_ids := [token_id for token_id in ids if not 0 <= token_id < vocabulary_size]:
        raise ValueError(f"{name} has the token id {invalid_ids[0]}, but ids must be from 0 to {vocabulary_size - 1}.")


def _check_memory(
    model: Any, dimensions: ModelDimensions, length: int, max_nodes: int, max_edges: int, has_transcoders: bool
) -> None:
    """Raise `UnsupportedOperationError` if the estimated memory for `length` tokens exceeds the free memory."""
    layer_count, head_count, d_model = dimensions.n_layers, dimensions.n_heads, dimensions.d_model
    neuron_count = layer_count * length * dimensions.d_mlp
    node_count = (max_nodes if has_transcoders else min(max_nodes, neuron_count)) + (layer_count + 1) * length
    edge_count = min(max_edges, node_count**2 // 2)
    weight = next(model.parameters())
    element_bytes = max(weight.dtype.itemsize, 4)
    pattern_elements = (layer_count + 4) * head_count * length**2
    activation_elements = 10 * neuron_count + 12 * layer_count * length * d_model
    device_bytes = element_bytes * (pattern_elements + activation_elements + 2 * node_count * layer_count * d_model)
    host_bytes = 2 * edge_count * (element_bytes * layer_count * head_count + 32)
    description = (
        f"An attribution graph of {length:,} tokens, with max_nodes={max_nodes:,} and max_edges={max_edges:,},"
    )
    if weight.device.type == "cpu":
        check_free_memory(device_bytes + host_bytes, description, remedy=MEMORY_REMEDY)
    else:
        check_free_memory(device_bytes, description, weight.device, MEMORY_REMEDY)
        check_free_memory(host_bytes, description, remedy=MEMORY_REMEDY)


def _check_sums(adjacency: Adjacency, dtype: torch.dtype) -> None:
    """Emit a warning if a node's edges do not sum to its input, which is computed from the real forward pass."""
    inputs = adjacency.nodes.inputs
    sums, magnitudes = (
        np.bincount(adjacency.targets, weights, len(inputs)) for weights in (adjacency.weights, abs(adjacency.weights))
    )
    error = np.nanmax(abs(sums - inputs) / np.maximum(magnitudes, np.nanmean(abs(inputs)) + 1e-30))
    if not error <= (SUM_TOLERANCE if dtype.itemsize >= 4 else HALF_PRECISION_SUM_TOLERANCE):
        emit_warning(
            f"A node's incoming edges differ from its input by {error:.1e} of their absolute sum, so the edges are "
            'not exact. Load the model with dtype="float64" to exclude rounding as the cause.'
        )


def _list_notes(frozen: FrozenModel) -> tuple[str, ...]:
    notes = []
    if frozen.network.logit_soft_cap is not None:
        notes.append("The logit is taken before the model's soft cap.")
    if hosts := [f"m{layer}" for layer, fraction in frozen.error_fractions.items() if fraction > MAX_ERROR_FRACTION]:
        notes.append(
            f"The transcoders for {', '.join(hosts)} leave more than {MAX_ERROR_FRACTION:.0%} of the MLP output's "
            "squared norm in their errors. Check that they were trained on this model, and that reads is right."
        )
    return tuple(notes)
