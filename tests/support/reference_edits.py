"""Applies `intervene`'s edits to a `ReferenceModel`, on one unpadded sequence at a time."""

import torch
from reference_model import get_token_indices

from circuits import CopyFrom, Edge
from circuits.components import parse_member

VECTOR = torch.randn(24, generator=torch.Generator().manual_seed(0))


def list_token_indices(pair, position, length):
    """Return the indices of `position` in a sequence of `length` tokens that starts with a prompt of `pair`."""
    indices = range(length)
    if position is None:
        return list(indices)
    if position.startswith("answer"):
        answer_indices = indices[len(pair.clean) - 1 :]
        offset = position.partition("+")[2]
        return list(answer_indices[int(offset) : int(offset) + 1] if offset else answer_indices)
    return [int(position)] if position.isdecimal() else list(indices[get_token_indices(pair, position)])


def run_with_edits(reference, pair, base_ids, source_ids, edits, means=None):
    """Return the logits and activations of `base_ids` under `edits`.

    `source_ids` is the other prompt, or None. `means` maps (site, layer) to the value for the edit "corpus_mean".
    """
    length = len(base_ids)
    source_cache = reference.run_with_cache(source_ids or base_ids)[1]
    members = [(parse_member(name), edit) for name, edit in edits.items()]
    edge_edits = [(member, edit) for member, edit in members if isinstance(member, Edge)]
    node_edits = [(member, edit) for member, edit in members if not isinstance(member, Edge)]

    def apply_edit(edit, position, value, other, mean=None):
        indices = list_token_indices(pair, position, length)
        value = value.clone()
        if isinstance(edit, CopyFrom):
            sources = [index for index in list_token_indices(pair, edit.position, length) if index < len(pair.clean)]
            value[indices] = value[[sources[min(offset, len(sources) - 1)] for offset in range(len(indices))]]
        elif callable(edit):
            value[indices] = edit(value[indices], other[indices])
        elif edit == "corpus_mean":
            value[[index for index in indices if index]] = mean
        else:
            value[indices] = {"corrupt": other[indices], "zero": 0}[edit]
        return value

    def compute_link_term(cache, link):
        keys = list_token_indices(pair, link.key, length)
        return cache["pattern", link.layer][:, link.index, keys] @ cache["v", link.layer][keys, link.index]

    def edit_nodes(site, layer, value):
        value = value.clone()
        for link, edit in node_edits:
            if (site, layer, link.site) == ("head", link.layer, "link"):
                term, other = (compute_link_term(cache, link) for cache in (reference.activations, source_cache))
                value[:, link.index] += apply_edit(edit, link.position, term, other) - term
        for component, edit in node_edits:
            key = ("resid" if component.site == "input" else component.site, component.layer)
            if (("logits", 0) if key == ("resid", reference.n_layers) else key) != (site, layer):
                continue
            unit = slice(None) if site in ("resid", "attn", "mlp", "logits") else component.index
            mean = means and means[site, layer][unit]
            other = source_cache[site, layer][:, unit]
            value[:, unit] = apply_edit(edit, component.position, value[:, unit], other, mean)
        return value

    if not edge_edits:
        return reference.run_with_cache(base_ids, edit_nodes)
    other_outputs = reference.compute_source_outputs(source_cache)
    mean_cache = means and {key: mean[None] for key, mean in means.items()}
    mean_outputs = reference.compute_source_outputs(mean_cache) if means else {}

    def compute_offset(reader_name, outputs):
        offset = 0
        for edge, edit in edge_edits:
            if str(edge.reader) == reader_name:
                name = str(edge.source)
                edited = apply_edit(edit, edge.position, outputs[name], other_outputs[name], mean_outputs.get(name))
                offset = offset + edited - outputs[name]
        return offset

    return reference.run_with_reader_offsets(base_ids, compute_offset, edit_nodes), reference.activations


def compute_reference_means(reference, sequences):
    """Return the mean activation by (site, layer) over all tokens of `sequences` except each first one."""
    caches = [reference.run_with_cache(ids)[1] for ids in sequences]
    keys = [key for key in caches[0] if key[0] not in ("scores", "pattern")]
    return {key: torch.cat([cache[key][1:] for cache in caches]).mean(0) for key in keys}


def generate_greedily(reference, pair, edits, token_count, means=None):
    """Return `token_count` greedy tokens after the clean prompt of `pair`, rerunning the sequence for each."""
    generated = ()
    for _ in range(token_count):
        source_ids = pair.corrupt and pair.corrupt + generated
        logits, _ = run_with_edits(reference, pair, pair.clean + generated, source_ids, edits, means)
        generated += (int(logits[-1].argmax()),)
    return generated
