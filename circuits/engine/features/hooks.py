"""Defines the hook functions that dictionaries need, and orders feature hooks among the hooks of their host site."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from ...nn.sequence_batch import PackedIndex
from ..forward_plan import HookFn, HookSite


@dataclass(frozen=True)
class AdditiveHook:
    """A hook function that adds `compute_delta(tokens)`. At a feature site, it needs no encoder forward pass."""

    compute_delta: Callable[[PackedIndex], Tensor]

    def __call__(self, value: Tensor, tokens: PackedIndex) -> Tensor:
        return value + self.compute_delta(tokens).to(value.dtype)


@dataclass(frozen=True)
class DictionaryHooks:
    """A placeholder for feature and error hooks in their host site's hook list. `SplicedBackend` replaces it."""

    feature_hooks: Sequence[HookFn]
    error_hooks: Sequence[HookFn]

    def __bool__(self) -> bool:
        return bool(self.feature_hooks or self.error_hooks)

    def __call__(self, value: Tensor, tokens: PackedIndex) -> Tensor:
        raise RuntimeError("DictionaryHooks reached a backend that has no dictionaries.")


def get_dictionary_sites(host_site: str, layer: int) -> tuple[HookSite, HookSite]:
    """Return the hook sites of the features and of the reconstruction error at `host_site` in `layer`."""
    return HookSite(f"{host_site}.feature", layer), HookSite(f"{host_site}.error", layer)


def append_hook(hook_fns: dict[HookSite, list[HookFn]], hook_site: HookSite, hook_fn: HookFn) -> None:
    """Append `hook_fn` at `hook_site`, after the existing hooks on that site's features and reconstruction error.

    `SplicedBackend` applies feature and error hooks last, so existing ones are moved to `hook_fns[hook_site]`.
    """
    host_site = "z" if hook_site.site == "head" else hook_site.site
    feature_site, error_site = get_dictionary_sites(host_site, hook_site.layer)
    site_hooks = hook_fns.setdefault(hook_site, [])
    if earlier_hooks := DictionaryHooks(hook_fns.pop(feature_site, []), hook_fns.pop(error_site, [])):
        site_hooks.append(earlier_hooks)
    site_hooks.append(hook_fn)
