"""Wraps a backend so that hook functions can act on a dictionary's features and reconstruction error.

A host activation equals its reconstruction plus an error term. For each dictionary that has hooks, a splice:

1. Encodes the host activation, or a transcoder's input, and applies the feature hooks.
2. Decodes the change in the features, without the decoder bias.
3. Applies the error hooks to the activation minus its reconstruction.
4. Adds both changes to the host activation.

A forward pass without such hooks is therefore identical to that of the original model.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from ...components import Component, get_host_site
from ...metrics.model_output import Readout
from ...model_dimensions import ModelDimensions
from ...nn.attention import HeadOutputProjection
from ...nn.functional import TensorFn, upcast
from ...nn.low_precision import LowPrecisionCache
from ...nn.network import Network
from ...nn.sequence_batch import PackedIndex, SequenceBatch
from ...runtime.devices import copy_to_device
from ...sites import DICTIONARY_SITES
from ..backends.protocol import Backend
from ..edges.streams import EdgeStream
from ..forward_plan import CacheView, ForwardPlan, HookFn, HookSite
from .binding import get_input_norm
from .dictionary import BoundDictionary
from .hooks import AdditiveHook, DictionaryHooks, get_dictionary_sites

PackedActivation = Float[Tensor, "token d"]
MAX_ERROR_FRACTION = 0.5  # a dictionary with a larger relative squared error gets a note
CENTRING_ERROR_RATIO = 0.8  # a dictionary gets a note if centring its input multiplies its error by less than this


class SplicedBackend:
    """A `Backend` that converts hooks on the features and errors of `dictionaries` into hooks for `inner`."""

    def __init__(self, inner: Backend, model: Any, dictionaries: Mapping[Component, BoundDictionary]) -> None:
        self.inner = inner
        self.capabilities = inner.capabilities
        self._model = model
        self._dictionaries = dictionaries
        self._hosts = sorted(dictionaries, key=lambda host: host.sort_key)
        self._is_parallel = ModelDimensions.from_model(model).parallel

    def run(self, batch: SequenceBatch, plan: ForwardPlan, edges: EdgeStream | None = None) -> Readout:
        return self.inner.run(batch, self._convert_plan(batch, plan, _Splice), edges)

    def get_start_index(self, earliest_change: Int[Tensor, "*any"]) -> Int[Tensor, "*any"]:
        return self.inner.get_start_index(earliest_change)

    def convert_output_projections(
        self, projections: Mapping[int, HeadOutputProjection]
    ) -> Mapping[int, HeadOutputProjection]:
        return self.inner.convert_output_projections(projections)

    def allocate_kv_cache(self, ids: Int[Tensor, "row pos"]) -> CacheView | None:
        return self.inner.allocate_kv_cache(ids)

    def check_sites(self, sites: Collection[str], example: SequenceBatch) -> None:
        host_sites = {get_host_site(site) for site in sites if site in DICTIONARY_SITES}
        spliced_sites = {
            dictionary.get_hook_site(host).site
            for host, dictionary in self._dictionaries.items()
            if host.site in host_sites
        }
        self.inner.check_sites(spliced_sites | (set(sites) - set(DICTIONARY_SITES)), example)

    def check_gradients(self, example: SequenceBatch) -> None:
        self.inner.check_gradients(example)

    def to_bfloat16(self, cache: LowPrecisionCache) -> Backend | None:
        inner = self.inner.to_bfloat16(cache)
        return None if inner is None else SplicedBackend(inner, self._model, self._dictionaries)

    def get_network(self) -> Network:
        return self.inner.get_network()

    @torch.no_grad()
    def list_reconstruction_notes(self, batch: SequenceBatch) -> tuple[str, ...]:
        """Return a warning for each dictionary with a high reconstruction error on `batch` or uncentred input."""
        notes = []
        for host, dictionary in self._dictionaries.items():
            error_fraction = self._compute_error_fraction(batch, host, dictionary)
            centred_fraction = self._compute_error_fraction(batch, host, replace(dictionary, centred=True))
            if centred_fraction < CENTRING_ERROR_RATIO * error_fraction:
                notes.append(
                    f"The dictionary for {host} fits a centred input better. "
                    "If it was trained on centred activations, pass Dictionary(sae, centred=True)."
                )
            elif error_fraction > MAX_ERROR_FRACTION:
                notes.append(
                    f"The dictionary for {host} leaves {error_fraction:.0%} of that site's squared norm in its "
                    "reconstruction error, so its features explain little of the activation."
                )
        return tuple(notes)

    def _compute_error_fraction(self, batch: SequenceBatch, host: Component, dictionary: BoundDictionary) -> float:
        """Return the squared reconstruction error of `dictionary`, relative to the squared activation at `host`.

        Position 0 is excluded: its residual is an outlier, on which most dictionaries were not trained.
        """
        squared_norms = []

        def record_norm(value: PackedActivation, tokens: PackedIndex) -> PackedActivation:
            is_included = (tokens.pos > 0) & ~_find_excluded_tokens(dictionary, batch, tokens)
            squared_norms.append((upcast(value - value.mean(-1, keepdim=True)).square().sum(1) * is_included).sum())
            return value

        _, error_site = get_dictionary_sites(host.site, host.layer)
        backend = SplicedBackend(self.inner, self._model, {host: dictionary})
        plan = ForwardPlan({error_site: [record_norm]})
        self.inner.run(batch, backend._convert_plan(batch, plan, partial(_Splice, observer=record_norm)))
        activation_norm, error_norm = squared_norms
        return float(error_norm / activation_norm.clamp_min(1e-20))

    def _convert_plan(
        self, batch: SequenceBatch, plan: ForwardPlan, build_splice: Callable[..., _Splice]
    ) -> ForwardPlan:
        """Return `plan` with its feature and error hooks replaced by host-site hooks from `build_splice`."""
        hook_fns = {
            hook_site: list(functions)
            for hook_site, functions in plan.hook_fns.items()
            if hook_site.site not in DICTIONARY_SITES
        }
        recorded: dict[HookSite, Tensor] = {}
        recorded_sites: set[HookSite] = set()
        for host in self._hosts:
            dictionary = self._dictionaries[host]
            input_norm = get_input_norm(self._model, host.layer, dictionary)
            splice = build_splice(host, dictionary, batch, recorded, self._is_parallel, input_norm)
            if not _insert_splice(hook_fns, plan, splice):
                continue
            if dictionary.reads is not None or host.site == "mid":
                recorded_sites.add(HookSite("resid", host.layer))
            if dictionary.reads is not None:
                recorded_sites.add(HookSite("attn", host.layer))
        for hook_site in recorded_sites:
            hook_fns.setdefault(hook_site, []).append(partial(_record_activation, recorded, hook_site))
        # A splice needs its host activation to be computed, and its recorded inputs to cover the same tokens.
        required_mlps = {HookSite("mlp", layer) for site, layer in hook_fns if site == "mlp_unnormed"}
        return replace(
            plan,
            hook_fns=hook_fns,
            skipped_sites=plan.skipped_sites - required_mlps,
            output_tokens_only=plan.output_tokens_only and not recorded_sites,
        )


@dataclass(frozen=True)
class _Splice:
    """Applies one dictionary's feature and error hooks during one forward pass."""

    host: Component
    dictionary: BoundDictionary
    batch: SequenceBatch
    recorded: Mapping[HookSite, Tensor]  # the layer's residual and attention output, filled during the forward pass
    is_parallel: bool
    input_norm: TensorFn
    observer: HookFn | None = None  # called on the host activation before the error hooks

    def apply_hooks(self, hooks: DictionaryHooks, value: Tensor, tokens: PackedIndex) -> Tensor:
        """Return `value`, the activation at the backend's hook site, plus the change that `hooks` cause."""
        delta = self._compute_delta(hooks, value.flatten(1), tokens)
        if delta is None:
            return value
        return (value + self._mask_excluded_tokens(delta, tokens).reshape(value.shape)).to(value.dtype)

    def _compute_delta(
        self, hooks: DictionaryHooks, value: PackedActivation, tokens: PackedIndex
    ) -> PackedActivation | None:
        """Return the change in the host activation `value`, or None if `hooks` only read the features."""
        dictionary = self.dictionary
        if all(isinstance(hook, AdditiveHook) for hook in (*hooks.feature_hooks, *hooks.error_hooks)):
            additive_hooks: Any = hooks.feature_hooks
            deltas = (dictionary.decode_without_bias(hook.compute_delta(tokens)) for hook in additive_hooks)
            return _apply_hook_fns(hooks.error_hooks, sum(deltas, torch.zeros_like(upcast(value))), tokens)
        if self.host.site == "mid":
            value = self._get_recorded("resid") + value
        inputs = value if dictionary.reads is None else self.input_norm(self._compute_mlp_residual())
        features = self._mask_excluded_tokens(dictionary.encode(inputs), tokens)
        new_features = _apply_hook_fns(hooks.feature_hooks, features, tokens)
        delta = None if new_features is features else dictionary.decode_without_bias(new_features - features)
        if not hooks.error_hooks:
            return delta
        if self.observer is not None:
            self.observer(value, tokens)
        error = self._mask_excluded_tokens(value - dictionary.reconstruct(inputs, features), tokens)
        error_delta = _apply_hook_fns(hooks.error_hooks, error, tokens) - error
        return error_delta if delta is None else delta + error_delta

    def _compute_mlp_residual(self) -> PackedActivation:
        resid = self._get_recorded("resid")
        return resid if self.is_parallel else resid + self._get_recorded("attn")

    def _get_recorded(self, site: str) -> PackedActivation:
        return self.recorded[HookSite(site, self.host.layer)]

    def _mask_excluded_tokens(self, values: PackedActivation, tokens: PackedIndex) -> PackedActivation:
        if not self.dictionary.excluded_ids:
            return values
        return values.masked_fill(_find_excluded_tokens(self.dictionary, self.batch, tokens)[:, None], 0)


def _insert_splice(hook_fns: dict[HookSite, list[HookFn]], plan: ForwardPlan, splice: _Splice) -> bool:
    """Insert `splice` into `hook_fns` for each of its `DictionaryHooks`, and return whether any was inserted.

    Their order relative to the other hook functions of the host site is preserved.
    """
    host = splice.host
    splice_site = splice.dictionary.get_hook_site(host)
    host_site = HookSite(host.site, host.layer) if splice.dictionary.is_unnormed else splice_site
    ordered_hooks = [] if host.site == "mid" else hook_fns.pop(host_site, [])
    feature_site, error_site = get_dictionary_sites(host.site, host.layer)
    if last_hooks := DictionaryHooks(plan.hook_fns.get(feature_site, ()), plan.hook_fns.get(error_site, ())):
        ordered_hooks.append(last_hooks)
    for hook in ordered_hooks:
        if isinstance(hook, DictionaryHooks):
            hook_fns.setdefault(splice_site, []).append(partial(splice.apply_hooks, hook))
        else:
            hook_fns.setdefault(host_site, []).append(hook)
    return any(isinstance(hook, DictionaryHooks) for hook in ordered_hooks)


def _find_excluded_tokens(
    dictionary: BoundDictionary, batch: SequenceBatch, tokens: PackedIndex
) -> Bool[Tensor, " token"]:
    """Return which of `tokens` have an id in `dictionary.excluded_ids`."""
    excluded_ids = torch.tensor(dictionary.excluded_ids, dtype=torch.long, device=batch.ids.device)
    return copy_to_device(torch.isin(batch.ids, excluded_ids), batch.device)[tokens.row, tokens.pos]


def _apply_hook_fns(hook_fns: Sequence[HookFn], value: Tensor, tokens: PackedIndex) -> Tensor:
    for hook_fn in hook_fns:
        value = hook_fn(value, tokens)
    return value


def _record_activation(
    recorded: dict[HookSite, Tensor], hook_site: HookSite, value: Tensor, tokens: PackedIndex
) -> Tensor:
    recorded[hook_site] = value
    return value
