"""Reference implementations of the metrics and ablations that need no corrupt prompt, on `ReferenceModel`."""

from itertools import product

import numpy as np
import tiny
import torch
from reference_model import get_token_indices

from circuits import Task


def build_text_task(text_count=4, seed=0, **settings):
    """Return an unpaired task of random token ids with mixed lengths, and the positions `word` and `span`."""
    pairs = tiny.build_task(text_count, seed)
    return Task.from_texts([pair.clean for pair in pairs], positions=[pair.positions for pair in pairs], **settings)


def compute_text_logprob(logits, ids):
    return logits[:-1].log_softmax(-1)[range(len(ids) - 1), ids[1:]].mean()


def compute_token_means(reference, texts):
    """Return the mean of each activation over all but the first token of `texts`."""
    caches = [reference.run_with_cache(ids)[1] for ids in texts]
    keys = [key for key in caches[0] if key[0] not in ("scores", "pattern")]
    return {key: torch.cat([cache[key][1:] for cache in caches]).mean(0) for key in keys}


def build_ablation_hook(source, targets, first_index=0):
    """Return a hook that replaces `targets`, (site, layer, unit) tuples, from `source` at `first_index` and later."""

    def ablate(site, layer, value):
        value = value.clone()
        for unit in (unit for *key, unit in targets if key == [site, layer]):
            index = (slice(first_index, None), slice(None) if unit is None else unit)
            value[index] = 0 if source is None else source[site, layer].expand_as(value)[index]
        return value

    return ablate


def list_targets(site):
    """Return the (site, layer, unit) tuples of a sweep of `site` on a tiny model."""
    return list(product([site], range(3), range(4) if site in ("head", "q", "k", "v", "pattern") else [None]))


def read_metric(reference, metric, pair, activations):
    """Return the internal `metric` of `pair`, from the `activations` of `reference`."""
    component = metric.component
    query_indices, *key_indices = (get_token_indices(pair, name) for name in metric.positions)
    site = "logits" if (component.site, component.layer) == ("resid", reference.n_layers) else component.site
    values = activations[site, 0 if site == "logits" else component.layer][: len(pair.clean)]
    if key_indices:
        return values[query_indices, component.index][:, : len(pair.clean)][:, key_indices[0]].sum(1).mean()
    if metric.direction is None:
        return values[query_indices, component.index].mean()
    direction = torch.tensor(metric.direction)
    if site == "head" and len(direction) != values.shape[2]:
        values = reference._compute_head_outputs(component.layer, values)[component.index]
    elif values.ndim == 3:
        values = values[:, component.index]
    return (values[query_indices] @ direction / direction.norm()).mean()


def measure_metric(reference, task, side="clean", build_hook=lambda pair: None):
    """Return the internal metric of `task` on each prompt of `side`, under the hook `build_hook(pair)`."""
    return np.array(
        [
            float(read_metric(reference, task.metric, pair, reference.run_with_cache(getattr(pair, side), hook)[1]))
            for pair, hook in zip(task, map(build_hook, task), strict=True)
        ]
    )
