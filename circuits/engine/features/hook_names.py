"""Maps the TransformerLens or Hugging Face hook names in SAELens metadata to activations of the model."""

import re
from typing import Any, NamedTuple

from ...models.conversion import build_config_scale, build_sublayer_norms
from ...nn.functional import identity


class Activation(NamedTuple):
    """An activation in `layer`. `site` is a host site, an `*_unnormed` hook site, or an MLP's normalised input."""

    site: str
    layer: int


_SITE_SUFFIXES = {
    "resid": ("hook_resid_pre", "hook_in", "ln1.hook_in"),
    "z": ("attn.hook_z", "hook_z", "attn.o.hook_in", "self_attn.o_proj.input"),
    "attn_unnormed": ("attn.hook_out", "ln1_post.hook_in", "attn", "attention", "self_attn", "self_attn.o_proj"),
    "attn": ("hook_attn_out", "ln1_post.hook_out"),
    "mid": ("hook_resid_mid", "hook_mlp_in", "ln2.hook_in"),
    "normalized": ("ln2.hook_normalized",),
    "mlp_in": ("mlp.hook_in", "ln2.hook_out", "ln_2", "pre_feedforward_layernorm"),
    "mlp_unnormed": ("mlp.hook_out", "ln2_post.hook_in", "mlp", "mlp.down_proj"),
    "mlp": ("hook_mlp_out", "ln2_post.hook_out", "post_feedforward_layernorm"),
}
"""The suffixes after `blocks.N.` in a hook name or `layers.N.` in a module name. A module name denotes its output."""
_SITES_BY_SUFFIX = {suffix: site for site, suffixes in _SITE_SUFFIXES.items() for suffix in suffixes}
_BLOCK_OUTPUT_SUFFIXES = ("hook_resid_post", "hook_out", "")
_BLOCK_PATTERN = re.compile(r"(?:(?:model|language_model|transformer|gpt_neox)\.)*(?:blocks|layers|h)\.(\d+)\.?(.*)")
_EMBEDDING_PATTERN = re.compile(r"hook_embed|embed\.hook_out|(?:\w+\.)*(?:embed_tokens|embed_in)")


def resolve_hook_name(model: Any, hook_name: str) -> Activation | None:
    """Return the activation that `hook_name` denotes in `model`, or None if no dictionary can be attached to it."""
    name = hook_name.removesuffix(".output")
    if _EMBEDDING_PATTERN.fullmatch(name):
        adds_positions = model.cfg.positional_embedding_type == "standard"
        is_residual = not adds_positions and build_config_scale(model, "embedding_multiplier") is identity
        return Activation("resid", 0) if is_residual else None
    match = _BLOCK_PATTERN.fullmatch(name)
    if match is None or int(match[1]) >= model.cfg.n_layers:
        return None
    layer = int(match[1])
    suffix = match[2]
    if suffix in _BLOCK_OUTPUT_SUFFIXES:
        return Activation("resid", layer + 1)
    block = model.blocks[layer]
    site = _SITES_BY_SUFFIX.get(suffix)
    if suffix == "post_attention_layernorm":  # it follows attention in Gemma and OLMo 2, and precedes the MLP elsewhere
        site = "attn" if "post_feedforward_layernorm" in _list_submodules(block) else "mlp_in"
    if suffix.startswith(("ln1.", "ln2.")) and build_sublayer_norms(model, block, suffix[:3])[0] is identity:
        return None  # in a post-norm block, these names differ between TransformerLens versions
    if site == "mlp_unnormed" and {"router", "moe"} & block._modules.keys():
        return None  # the module's output excludes this layer's routed experts
    if site == "mid" and model.cfg.parallel_attn_mlp:
        site = "resid"
    if site in ("attn_unnormed", "mlp_unnormed") and _is_added_directly(model, layer, site.removesuffix("_unnormed")):
        site = site.removesuffix("_unnormed")
    return None if site is None else Activation(site, layer)


def _list_submodules(block: Any) -> Any:
    return getattr(block, "original_component", block)._modules.keys()


def _is_added_directly(model: Any, layer: int, sublayer: str) -> bool:
    """Return whether the output of `sublayer`, "attn" or "mlp", reaches the residual stream with no norm or scale."""
    _, post_norm = build_sublayer_norms(model, model.blocks[layer], "ln1" if sublayer == "attn" else "ln2")
    if post_norm is not identity:
        return False
    hook_points = model.hook_dict
    module_output = hook_points.get(f"blocks.{layer}.{sublayer}.hook_out")
    return module_output is None or module_output is hook_points.get(f"blocks.{layer}.hook_{sublayer}_out")
