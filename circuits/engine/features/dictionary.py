"""Wraps a sparse autoencoder or transcoder, as the user declares it and as it is bound to one site of a model."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from jaxtyping import Float
from torch import Tensor

from ...components import Component
from ...models.introspection import freeze_parameters
from ...nn.functional import TensorFn, upcast
from ..forward_plan import HookSite

TranscoderInput = Literal["mlp_in", "normalized", "resid_mid"]


@dataclass(frozen=True, eq=False)
class Dictionary:
    """Declares the input of a sparse autoencoder or transcoder, as a value of the `dictionaries` argument.

    A SAELens object needs no wrapper, since its metadata names its input. Wrapping one skips the check that it is
    attached to the site on which it was trained. An incorrect `reads` or `centred` is not an error: it increases the
    reconstruction error, and a result has a note only if that error is large.

    Args:
        coder: An object with `encode` and `decode` methods on `[token, width]` tensors. Both must treat each token
            independently, and `decode` must be affine.
        reads: For a transcoder, which reconstructs an MLP's output, its input: `"mlp_in"` after the MLP's norm,
            `"normalized"` before that norm's gain, or `"resid_mid"` before the norm. None denotes an autoencoder.
        centred: Whether `coder` was trained on activations with each token's mean subtracted, as in
            TransformerLens's weight processing of GPT-2.

    Raises:
        ValueError: From the call that receives the dictionary, if `coder` or `reads` does not fit its site.

    Example:
        >>> class IdentityCoder:
        ...     def encode(self, activations):
        ...         return activations
        ...     def decode(self, features):
        ...         return features
        >>> dictionaries = {"r1": circuits.Dictionary(IdentityCoder(), centred=True)}
        >>> features = circuits.activations(model, task[:1], "feature", dictionaries=dictionaries).clean
        >>> features.shape[-1], bool(features.mean(-1).abs().max() < 1e-6)
        (40, True)
    """

    coder: Any
    reads: TranscoderInput | None = None
    centred: bool = False


@dataclass(frozen=True, eq=False)
class BoundDictionary(Dictionary):
    """A `Dictionary` with the settings for one site of one model. Its methods return at least float32."""

    is_unnormed: bool = False  # whether it reconstructs a sublayer's output before the norm or scale that follows
    input_norm: TensorFn | None = None  # for `reads="mlp_in"`: the norm used in training, if the model's differs
    offset: Float[Tensor, " d"] | None = None  # the model's activation minus the activation used in training
    excluded_ids: tuple[int, ...] = ()  # the token ids at which the activation bypasses the dictionary

    def get_hook_site(self, host: Component) -> HookSite:
        """Return the backend's hook site for `host`. A change to `mid` is added to the attention output."""
        site = f"{host.site}_unnormed" if self.is_unnormed else {"z": "head", "mid": "attn"}.get(host.site, host.site)
        return HookSite(site, host.layer)

    def encode(self, x: Float[Tensor, "token d_in"]) -> Float[Tensor, "token feature"]:
        """Return the feature activations for the model's activation `x`, after any offset and centring."""
        x = upcast(x)
        if self.offset is not None:
            x = x - self.offset.to(x)
        if self.centred:
            x = x - x.mean(-1, keepdim=True)
        with freeze_parameters(self.coder):
            return self.coder.encode(self._cast_for_coder(x)).to(x)

    def decode(self, features: Float[Tensor, "token feature"]) -> Float[Tensor, "token d_out"]:
        """Return the decoder's output for `features`, including its bias."""
        features = upcast(features)
        with freeze_parameters(self.coder):
            return self.coder.decode(self._cast_for_coder(features)).to(features)

    def decode_without_bias(self, features: Float[Tensor, "token feature"]) -> Float[Tensor, "token d_out"]:
        """Return the decoder's output for `features`, minus its output for zero."""
        return self.decode(features) - self.decode(features.new_zeros(1, features.shape[1]))

    def reconstruct(
        self, x: Float[Tensor, "token d_in"], features: Float[Tensor, "token feature"]
    ) -> Float[Tensor, "token d_out"]:
        """Return the reconstruction from `features`, including a transcoder's skip connection from the input `x`."""
        output = self.decode(features)
        if (skip_weight := getattr(self.coder, "W_skip", None)) is not None:
            x = upcast(x) - upcast(x).mean(-1, keepdim=True) if self.centred else x
            output = output + (x.to(skip_weight) @ skip_weight.detach().T).to(output)
        return output if self.offset is None else output + self.offset.to(output)

    def _cast_for_coder(self, x: Tensor) -> Tensor:
        return x if self._first_parameter is None else x.to(self._first_parameter)

    @cached_property
    def _first_parameter(self) -> Tensor | None:
        """The coder's first parameter, which determines its device and dtype."""
        return next(iter(getattr(self.coder, "parameters", list)()), None)
