"""Wraps a user-supplied edit function so that its result does not depend on how tokens are batched."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from numbers import Real
from typing import Any, NoReturn

import torch
import xxhash
from jaxtyping import Float, Int
from torch import Tensor

from ..components import Member
from ..engine import find_batch_dependence, sample_test_rows
from ..prompts.encoding import EncodedPair
from ..prompts.overlap import compute_pair_digest

Values = Float[Tensor, "token d"]
Indices = Int[Tensor, " token"]


class EditFunction:
    """A user-supplied `edit(value, other[, pair])` at one component, adapted to `FunctionEdit.function`.

    The constructor calls `edit` on test inputs, and rejects it if one token's output depends on other tokens. An edit
    that samples from torch's default generators is called once per token, with a seed derived from the token's pair and
    position.

    Args:
        edit: The user-supplied function.
        member: The component, link or edge that it edits.
        encoded_pairs: The pairs of the task. If they have no corrupt prompts, any use of `other` raises ValueError.
        sample: One token's activation at `member`. Test inputs have its width, dtype and device.
        key_counts: For an attention pattern, the number of keys that the edit receives for each pair. A query beyond
            that count, such as a generated token, receives the keys up to its position.

    Attributes:
        requires_grad: Whether any call of `edit` has returned a tensor that requires a gradient.
        retains_graph: Whether outputs stay attached to the autograd graph. Only `TaskRunner.run_with_autograd`
            supports that.
    """

    def __init__(
        self,
        edit: Callable[..., Any],
        member: Member,
        encoded_pairs: Sequence[EncodedPair],
        sample: Tensor,
        key_counts: Sequence[int] | None = None,
    ) -> None:
        self._edit = edit
        self._member = member
        self._key_counts = key_counts
        self._encoded_pairs = encoded_pairs
        self._pair_parameters = _get_pair_parameters(edit, member)
        self._is_grad_enabled = torch.is_grad_enabled()
        self._pair_seeds: list[int] = []
        self.requires_grad = False
        self.retains_graph = False
        self._check_token_independence(sample)

    @property
    def is_random(self) -> bool:
        """Whether the edit samples from torch's default generators."""
        return bool(self._pair_seeds)

    def __call__(self, value: Values, other: Values, pair_indices: Indices, positions: Indices) -> Values:
        if self._key_counts is None:
            return self._edit_tokens(value, other, pair_indices, positions)
        # The key axis is padded to the longest sequence in the batch. The edit receives each pair's unpadded keys.
        lengths = torch.tensor([self._key_counts[index] for index in pair_indices.tolist()])
        lengths = torch.maximum(lengths, positions.cpu() + 1)
        for length in lengths.unique().tolist():
            rows = (lengths == length).nonzero()[:, 0].to(value.device)
            output = self._edit_tokens(value[rows, :length], other[rows, :length], pair_indices[rows], positions[rows])
            value = value.index_put((rows,), torch.nn.functional.pad(output, (0, value.shape[1] - length)))
        return value

    def _edit_tokens(self, value: Values, other: Values, pair_indices: Indices, positions: Indices) -> Values:
        """Apply the edit to all tokens in one call, or in one seeded call per token if it is random."""
        if not self.is_random:
            return self._call_edit(value, other, pair_indices)
        outputs = []
        with _fork_generators() as generators:
            for row, (pair_index, position) in enumerate(zip(pair_indices.tolist(), positions.tolist(), strict=True)):
                token_seed = xxhash.xxh3_64_intdigest(b"%d" % position, self._pair_seeds[pair_index])
                for generator in generators:
                    generator.manual_seed(token_seed)
                token_inputs = (tensor[row : row + 1].clone() for tensor in (value, other, pair_indices))
                outputs.append(self._call_edit(*token_inputs))
        return torch.cat(outputs)

    def _call_edit(self, value: Values, other: Values, pair_indices: Indices) -> Values:
        """Call the edit, validate its output, and broadcast the output to the shape and dtype of `value`."""
        if not self._encoded_pairs[0].is_paired:
            other = other.as_subclass(_MissingActivation)
        with torch.set_grad_enabled(self._is_grad_enabled):
            output = self._edit(value, other, **dict.fromkeys(self._pair_parameters, pair_indices))
        is_tensor = isinstance(output, Tensor)
        is_valid = _is_broadcastable(output.shape, value.shape) if is_tensor else isinstance(output, Real)
        if not is_valid:
            actual = f"shape {tuple(output.shape)}" if is_tensor else repr(output)
            raise ValueError(
                f"The edit of {self._member} returned {actual}, "
                f"but it must return a tensor with its input's shape, {tuple(value.shape)}."
            )
        output = torch.as_tensor(output)
        self.requires_grad |= output.requires_grad and self._is_grad_enabled
        return (output if self.retains_graph else output.detach()).to(value).expand_as(value)

    def _check_token_independence(self, sample: Tensor) -> None:
        """Detect whether the edit is random, and raise ValueError if a token's output depends on its batch."""
        for inputs in self._generate_test_inputs(sample):
            if not self.is_random and _uses_generators(partial(self._call_edit_on_copies, inputs)):
                self._pair_seeds = derive_pair_seeds(self._encoded_pairs, int(torch.randint(2**62, ())))
            if reason := find_batch_dependence(partial(self._call_edit_on_rows, inputs), inputs[0]):
                raise ValueError(
                    f"The edit of {self._member} must treat each token independently, but {reason}. Its input is "
                    "[token, width], with tokens of many prompts: reduce over the last axis only, as in "
                    "x.norm(dim=-1, keepdim=True), select tokens by position, as in r8@end, and draw random numbers "
                    "from torch's default generator."
                )

    def _generate_test_inputs(self, sample: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
        """Yield synthetic arguments for `__call__`, with the dtype and device of `sample`."""
        widths = self._key_counts or [sample.numel()] * len(self._encoded_pairs)
        width = widths[0]
        eligible_pairs = [index for index, pair_width in enumerate(widths) if pair_width == width]
        for test_rows in zip(sample_test_rows(width), sample_test_rows(width, seed=1), strict=True):
            value, other = ((rows.softmax(1) if self._key_counts else rows).to(sample) for rows in test_rows)
            positions = torch.arange(len(value), device=sample.device)
            evenly_spaced_indices = positions * (len(eligible_pairs) - 1) // (len(value) - 1)
            pair_indices = torch.tensor(eligible_pairs, device=sample.device)[evenly_spaced_indices]
            yield value, other, pair_indices, positions % width if self._key_counts else positions

    def _call_edit_on_copies(self, inputs: Sequence[Tensor]) -> Tensor:
        return self(*(tensor.clone() for tensor in inputs))

    def _call_edit_on_rows(self, inputs: Sequence[Tensor], rows: Any) -> Tensor:
        return self(*(tensor[rows] for tensor in inputs))


class _MissingActivation(Tensor):
    """The argument `other` on a task with no corrupt prompts. Any operation on it raises ValueError."""

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(
            "An edit function reads its second argument, which is the corrupt prompt's activation, but there are no "
            "corrupt prompts. Ignore it, as in lambda value, _: 2 * value, or pass a Task of prompt pairs."
        )


def derive_pair_seeds(encoded_pairs: Sequence[EncodedPair], base_seed: int) -> list[int]:
    """Derive an order-independent seed per pair from its tokens and `base_seed`. Duplicate pairs get distinct seeds."""
    occurrence_counts = Counter[str]()
    seeds = []
    for digest in map(compute_pair_digest, encoded_pairs):
        occurrence_counts[digest] += 1
        seeds.append(xxhash.xxh3_64_intdigest(f"{digest} {occurrence_counts[digest]}".encode(), base_seed))
    return seeds


@contextmanager
def _fork_generators() -> Iterator[list[torch.Generator]]:
    """Yield the default generator of each initialised device, and restore their states on exit."""
    generators = [torch.default_generator, *torch.cuda.default_generators]
    states = [generator.get_state() for generator in generators]
    try:
        yield generators
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


def _uses_generators(function: Callable[[], object]) -> bool:
    """Return whether calling `function` advances the state of a default generator."""
    with _fork_generators() as generators:
        states = [generator.get_state() for generator in generators]
        function()
        return not all(generator.get_state().equal(state) for generator, state in zip(generators, states, strict=True))


def _is_broadcastable(shape: torch.Size, expected: torch.Size) -> bool:
    """Return whether `shape` is `expected`, one row of `expected`, or a scalar."""
    return shape in (expected, expected[1:], (1, expected[1]), ())


def _get_pair_parameters(edit: Callable[..., Any], member: Member) -> list[str]:
    """Return the name of the parameter of `edit` that receives the pair indices, in a list of length 0 or 1.

    It is the first parameter after `value` and `other` that has no default, or that is named `pair` or `pairs`.
    """
    try:
        signature = inspect.signature(edit.forward if isinstance(edit, torch.nn.Module) else edit)
    except ValueError:  # a built-in function has no signature
        return []
    parameters = list(signature.parameters.values())
    if len(parameters) < 2 and not any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
        raise ValueError(f"The edit of {member} must take two tensors, as in lambda value, other: 2 * value.")
    for parameter in parameters[2:]:
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if not is_variadic and (parameter.default is parameter.empty or parameter.name in ("pair", "pairs")):
            return [parameter.name]
    return []
