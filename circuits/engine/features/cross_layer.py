"""Holds the weights of a cross-layer transcoder, and splits it into one dictionary per encoder layer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from ...config.validation import check_choice
from ...model_dimensions import ModelDimensions
from ...nn.linear import apply_linear
from .dictionary import BoundDictionary, TranscoderInput


@dataclass(frozen=True, eq=False)
class CrossLayerTranscoder:
    """The weights of a cross-layer transcoder, as the `dictionaries` argument of `explain_prediction`.

    A feature reads the input of one layer's MLP, and reconstructs what that MLP and all later ones add to the residual
    stream. Each argument except `reads` has one tensor per layer, in the layout of circuit-tracer's parameters.

    Args:
        encoder_weights: `W_enc`, each `[feature, d_model]`.
        encoder_biases: `b_enc`, each `[feature]`.
        decoder_weights: `W_dec`, each `[feature, n_layers - layer, d_model]`.
        decoder_biases: `b_dec`, each `[d_model]`.
        thresholds: The JumpReLU thresholds, each `[feature]` or `[1, feature]`. None selects ReLU.
        skip_weights: `W_skip`, each `[d_model, d_model]`, by which the encoder's input is multiplied on the right.
        reads: The encoder's input, as for `Dictionary`.

    Raises:
        ValueError: A tensor shape does not match the model. The function that receives the transcoder raises it.

    Example:
        >>> decoders = [torch.randn(8, 3 - layer, 24) for layer in range(3)]
        >>> weights = torch.randn(3, 8, 24), torch.zeros(3, 8), decoders, torch.zeros(3, 24)
        >>> transcoder = circuits.CrossLayerTranscoder(*weights)
        >>> graph = circuits.explain_prediction(text_model, "w3 w4", dictionaries=transcoder)
        >>> graph.nodes.loc["m1.error@0", "kind"]
        'error'
    """

    encoder_weights: Sequence[Tensor] | Tensor
    encoder_biases: Sequence[Tensor] | Tensor
    decoder_weights: Sequence[Tensor]
    decoder_biases: Sequence[Tensor] | Tensor
    thresholds: Sequence[Tensor] | Tensor | None = None
    skip_weights: Sequence[Tensor] | Tensor | None = None
    reads: TranscoderInput = "resid_mid"

    def split_layers(self, dimensions: ModelDimensions) -> dict[int, BoundDictionary]:
        """Validate the shapes against `dimensions`, and return the dictionary of each layer's features."""
        check_choice("reads", self.reads, get_args(TranscoderInput))
        layer_count, d_model = dimensions.n_layers, dimensions.d_model
        weights = {name: value for name, value in vars(self).items() if name != "reads" and value is not None}
        for name, tensors in weights.items():
            if len(tensors) != layer_count:
                raise ValueError(
                    f"{name} has {len(tensors)} tensors, but it needs one for each of {layer_count} layers."
                )
        dictionaries = {}
        for layer in range(layer_count):
            feature_count = len(self.encoder_weights[layer])
            valid_shapes: dict[str, list[tuple[int, ...]]] = {
                "encoder_weights": [(feature_count, d_model)],
                "encoder_biases": [(feature_count,)],
                "decoder_weights": [(feature_count, layer_count - layer, d_model)],
                "decoder_biases": [(d_model,)],
                "thresholds": [(feature_count,), (1, feature_count)],
                "skip_weights": [(d_model, d_model)],
            }
            layer_weights = {name: tensors[layer].detach() for name, tensors in weights.items()}
            for name, tensor in layer_weights.items():
                if tensor.shape not in valid_shapes[name]:
                    raise ValueError(
                        f"{name}[{layer}] has the shape {tuple(tensor.shape)}, but this model needs "
                        f"{valid_shapes[name][0]}. Use a transcoder that was trained on this model."
                    )
            dictionaries[layer] = BoundDictionary(_LayerCoder(layer_weights), self.reads)
        return dictionaries


class _LayerCoder:
    """Encodes and decodes one layer's features.

    `decode` concatenates the outputs for this and all later layers, and adds only this layer's decoder bias.
    """

    def __init__(self, weights: dict[str, Tensor]) -> None:
        self._weights = weights
        self.W_dec = weights["decoder_weights"].flatten(1)
        self.W_skip = weights["skip_weights"].T if "skip_weights" in weights else None

    def encode(self, x: Float[Tensor, "token d_model"]) -> Float[Tensor, "token feature"]:
        weights = self._weights
        inputs = apply_linear(x, weights["encoder_weights"].to(x.dtype), weights["encoder_biases"].to(x.dtype))
        return inputs * (inputs > weights["thresholds"].to(x)) if "thresholds" in weights else inputs.relu()

    def decode(self, features: Float[Tensor, "token feature"]) -> Float[Tensor, "token d_out"]:
        bias = self._weights["decoder_biases"].to(features)
        output = (features.to(self.W_dec.device) @ self.W_dec.to(features.dtype)).to(features)
        return output + F.pad(bias, (0, output.shape[1] - len(bias)))
