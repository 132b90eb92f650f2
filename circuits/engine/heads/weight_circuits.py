"""Computes a head's QK and OV circuits on given tokens, and its composition with earlier heads, from the weights."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from ...components import Component
from ...nn.functional import gather_rows, upcast
from ...nn.norm import Norm
from ..sequence_runner import SequenceRunner
from ..value_maps import ValueMaps
from .head_weights import HeadInput, fold_norm, get_attention, get_network, get_output_matrix

CPU = torch.device("cpu")


class WeightCircuits:
    """The weights of `head`, with the centring and gains of the norms, and without biases or positions.

    Attributes:
        has_rotary: Whether the head has rotary positions. If True, the QK circuit is for relative position 0.
    """

    def __init__(self, runner: SequenceRunner, head: Component) -> None:
        self._runner = runner
        self._head = head
        self._network = get_network(runner.runtime)
        self._attention = get_attention(self._network, head.layer)
        self.has_rotary = self._attention.rotary is not None

    @torch.no_grad()
    def compute_tables(
        self, source_ids: Sequence[int], target_ids: Sequence[int], key_through: Component | None, uses_first_mlp: bool
    ) -> tuple[Float[Tensor, "query key"], Float[Tensor, "key query"]]:
        """Return the QK table (scores from `target_ids` to `source_ids`) and the OV table (centred output logits).

        Args:
            source_ids: The tokens that the head attends to.
            target_ids: The query tokens of the QK table, and the output tokens of the OV table.
            key_through: An earlier head whose output on a source token is the input of the key.
            uses_first_mlp: Whether a token's input to a head after layer 0 includes the first MLP's output.
        """
        head, network = self._head, self._network
        inputs = ValueMaps(self._runner).compute_token_inputs([*source_ids, *target_ids])
        embedded = upcast(inputs.embedded)
        extended = embedded + inputs.after_first_mlp if uses_first_mlp and network.dimensions.d_mlp else embedded
        sources, targets = slice(len(source_ids)), slice(len(source_ids), None)

        def get_inputs(reader: Component, tokens: slice) -> Tensor:
            return (extended if reader.layer else embedded)[tokens]

        key_inputs = get_inputs(head, sources)
        if key_through is not None:
            key_inputs = self._apply_ov_circuit(key_through, get_inputs(key_through, sources))
        queries = self._get_input(head, "q").project_without_bias(get_inputs(head, targets))
        scores = queries @ self._get_input(head, "k").project_without_bias(key_inputs).T * self._attention.scale

        unembedding = network.unembed.weight
        rows = gather_rows(unembedding, torch.tensor(target_ids)).to(embedded)
        directions = fold_norm(rows - unembedding.mean(0, dtype=embedded.dtype).to(embedded), network.final_norm)
        logits = network.logit_scale(self._apply_ov_circuit(head, get_inputs(head, sources))) @ directions.T
        return scores.cpu(), logits.cpu()

    @torch.no_grad()
    def compute_composition(
        self, writers: Sequence[Component], draw_count: int, seed: int
    ) -> tuple[Float[Tensor, "qkv head"], Float[Tensor, "qkv head draw"]]:
        """Return ‖AB‖ / (‖A‖ ‖B‖) for the head's circuits A and the OV circuit B of each of `writers`.

        The second tensor holds the same scores with B's output rotated at random, `draw_count` times.
        """
        # A LayerNorm removes the mean of each head's output, so that direction must not count in a circuit's norm.
        norm = self._attention.norm
        is_centred = isinstance(norm, Norm) and norm.subtracts_mean

        def centre_rows(rows: Tensor) -> Tensor:
            return rows - rows.mean(-1, keepdim=True) if is_centred else rows

        q, k, v = (self._get_input(self._head, site).matrix.cpu() for site in "qkv")
        output = centre_rows(get_output_matrix(self._network, self._head, CPU).T).T
        readers = torch.stack([_reduce_product(k.T, q), _reduce_product(q.T, k), _reduce_product(output, v)])
        dimensions = self._network.dimensions
        d_model = dimensions.d_model
        rank = min(max(dimensions.get_head_size(writer.layer) for writer in writers), d_model - is_centred)
        scores = q.new_zeros(3, len(writers))
        spectra = q.new_zeros(len(writers), rank)  # the squared singular values of each normalised OV circuit
        for index, writer in enumerate(writers):
            output_rows = centre_rows(get_output_matrix(self._network, writer, CPU).T)
            circuit = _reduce_product(self._get_input(writer, "v").matrix.cpu().T, output_rows)
            scores[:, index] = torch.linalg.matrix_norm(readers @ circuit.T)
            singular_values = torch.linalg.svdvals(circuit)[:rank]
            spectra[index, : len(singular_values)] = singular_values.square()

        # A random rotation keeps B's singular values, and replaces its output directions with a random frame.
        generator = torch.Generator().manual_seed(seed)
        random_scores = []
        for _ in range(draw_count):
            frame = torch.linalg.qr(centre_rows(torch.randn(rank, d_model, generator=generator)).T.to(q)).Q
            random_scores.append(((readers @ frame).square().sum(1) @ spectra.T).sqrt())
        return scores, torch.stack(random_scores, 2)

    def _get_input(self, head: Component, site: str) -> HeadInput:
        return HeadInput.from_network(self._network, head, site, self._runner.device)

    def _apply_ov_circuit(self, head: Component, inputs: Float[Tensor, "token d_model"]) -> Tensor:
        values = self._get_input(head, "v").project_without_bias(inputs)
        return values @ get_output_matrix(self._network, head, values.device).T


def _reduce_product(
    left: Float[Tensor, "d_out d_head"], right: Float[Tensor, "d_head d_in"]
) -> Float[Tensor, "_ d_in"]:
    """Return a matrix M of at most `d_head` rows with ‖M x‖ = ‖`left` `right` x‖ / ‖`left` `right`‖ for all x."""
    product = torch.linalg.qr(left).R @ right
    return product / product.norm().clamp_min(torch.finfo(product.dtype).tiny)
