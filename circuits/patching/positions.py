"""Resolves the `by_position` argument to position names, their axis labels and their token weights."""

from collections.abc import Iterable, Sequence
from itertools import islice

import torch
from jaxtyping import Float
from torch import Tensor

from ..components import Component
from ..engine import TaskRunner
from ..prompts.encoding import EncodedPair, Side
from ..prompts.tokenization import Tokenizer

ByPosition = bool | str | int | Iterable[str | int]
MAX_POSITIONS = 100_000


def resolve_positions(runner: TaskRunner, by_position: ByPosition) -> dict[str, str]:
    """Return a mapping from each position name that `by_position` selects to its axis label.

    True selects the task's named positions and one position for the remaining tokens. If the task names no position,
    True selects every token.
    """
    if by_position is False or by_position is None:
        return {}
    first_pair = runner.encoded_pairs[0]
    if by_position is True and (first_pair.common_position_names or runner.task.position_rules):
        names = _list_named_positions(runner.encoded_pairs)
    elif by_position is True or is_token_mode(by_position):
        names = _list_token_positions(runner.encoded_pairs)
    else:
        names = read_position_names(by_position)
    _check_position_names(runner, names)
    return _label_positions(runner, first_pair, names)


def is_token_mode(by_position: ByPosition) -> bool:
    """Return whether `by_position` is `"tokens"`. The type check prevents an elementwise comparison of an array."""
    return isinstance(by_position, str) and by_position == "tokens"


def read_position_names(by_position: ByPosition) -> list[str]:
    """Return the names in `by_position` as a list. Raise ValueError if it yields more than `MAX_POSITIONS`."""
    if isinstance(by_position, str) or not isinstance(by_position, Iterable):
        return [str(by_position)]
    names = list(map(str, islice(by_position, MAX_POSITIONS + 1)))
    if len(names) > MAX_POSITIONS:
        raise ValueError(f"by_position has more than {MAX_POSITIONS:,} positions, which is the limit. Pass fewer.")
    return names


def do_token_indices_align(encoded_pairs: Sequence[EncodedPair]) -> bool:
    """Return whether all `encoded_pairs` have the same template, length and token indices of named positions."""
    names = encoded_pairs[0].common_position_names
    layouts = {(pair.template, len(pair.clean), *map(pair.positions.get, names)) for pair in encoded_pairs}
    return len(layouts) == 1


def get_token_positions(runner: TaskRunner) -> dict[str, str]:
    """Return the position name and axis label of each token of the longest prompt. Shorter prompts use a prefix."""
    longest_pair = max(runner.encoded_pairs, key=lambda pair: len(pair.clean))
    return _label_positions(runner, longest_pair, _list_token_positions([longest_pair]))


def compute_position_weights(runner: TaskRunner, side: Side, names: Sequence[str]) -> Float[Tensor, "pair name pos"]:
    """Compute weights that average over the tokens of each position in `names`, in each pair's `side` prompt."""
    _check_position_names(runner, names)
    max_length = max(len(pair.get_prompt(side)) for pair in runner.encoded_pairs)
    for pair_index, pair in enumerate(runner.encoded_pairs):
        for name in filter(pair.is_answer_position, names):  # these continue beyond the prompt
            if not (token_indices := pair.locate_position_in_prompt(side, name)):
                raise ValueError(
                    f"In {runner.task.describe_origin(pair_index)}: the first answer is too short for the position "
                    f"{name!r}. Select the pairs with longer answers."
                )
            max_length = max(max_length, token_indices[-1] + 1)
    weights = torch.zeros(len(runner), len(names), max_length)
    for pair_index, pair in enumerate(runner.encoded_pairs):
        for name_index, name in enumerate(names):
            if token_indices := pair.locate_position_in_prompt(side, name):
                weights[pair_index, name_index, list(token_indices)] = 1 / len(token_indices)
    return weights


def expand_over_positions(components: Iterable[Component], positions: Iterable[str]) -> list[Component]:
    """Return each of `components` at each of `positions`, or `components` unchanged if `positions` is empty."""
    positions = list(positions)
    if not positions:
        return list(components)
    return [component.at(position) for component in components for position in positions]


def _check_position_names(runner: TaskRunner, names: Iterable[str]) -> None:
    """Raise ValueError if the runner's task cannot resolve one of `names`."""
    runner.get_position_groups(Component("input", position=name) for name in names)


def _label_positions(runner: TaskRunner, pair: EncodedPair, names: Sequence[str]) -> dict[str, str]:
    """Map each of `names` to its axis label. The label of a token index includes that token's text in `pair`."""
    token_texts = Tokenizer(runner.model).decode_incrementally(pair.clean)

    def format_label(name: str) -> str:
        token_indices = pair.locate_position(name)
        is_index = name.removeprefix("-").isdecimal()
        return f"{name} {token_texts[token_indices[0]]}" if token_indices and is_index else name

    return {name: format_label(name) for name in names}


def _list_named_positions(encoded_pairs: Sequence[EncodedPair]) -> list[str]:
    """Return the position names of `encoded_pairs` in token order, then `end` and `other` for uncovered tokens."""
    first_pair = encoded_pairs[0]
    names = sorted(
        first_pair.common_position_names, key=lambda name: sum(pair.positions[name].start for pair in encoded_pairs)
    )
    if not any(all(pair.positions[name].stop == len(pair.clean) for pair in encoded_pairs) for name in names):
        names.append("end")
    if not first_pair.tokenizer_mismatch and any(pair.unnamed_indices for pair in encoded_pairs):
        names.append(first_pair.remainder_name)
    return list(dict.fromkeys(names))


def _list_token_positions(encoded_pairs: Sequence[EncodedPair]) -> list[str]:
    """Return one position name per token. Raise ValueError if the clean prompts differ in length."""
    lengths = sorted({len(pair.clean) for pair in encoded_pairs})
    if len(lengths) > 1:
        raise ValueError(
            f"The prompts have {lengths[0]} to {lengths[-1]} tokens, so token indices do not align. Name "
            "positions with PromptPair(..., positions={'subject': 3}), or use negative indices: by_position=[-2, -1]."
        )
    if encoded_pairs[0].bos:
        return ["bos", *map(str, range(lengths[0] - 1))]
    return list(map(str, range(lengths[0])))
