"""Classifies a head's token-to-token mappings with spelling rules. It is the default `describer` function."""

from collections import Counter
from collections.abc import Callable, Sequence

Mappings = Sequence[tuple[str, Sequence[str]]]
"""Source tokens, each with the head's top output tokens for it, in descending order of logit."""
Describer = Callable[[Mappings], str | None]
Rule = Callable[[str, Sequence[str]], bool]
MIN_MATCH_FRACTION = 2 / 3  # 20 of 30 mappings
_REPLACEMENT_CHARACTER = "\ufffd"


def _normalize_token(token: str) -> str:
    return token.strip().casefold()


def _has_same_stem(source: str, target: str) -> bool:
    return len(source) >= 3 and (target.startswith(source[:3]) or source in target)


def _build_majority_rule(predicate: Callable[[str, str], bool]) -> Rule:
    """Build a rule that matches a mapping if `predicate(source, target)` is true for more than half of its targets."""
    return lambda source, targets: 2 * sum(predicate(source, target) for target in targets) > len(targets)


RULES: dict[str, Rule] = {
    "copies the token": lambda source, targets: bool(source) and source in targets,
    "same stem": lambda source, targets: any(_has_same_stem(source, target) for target in targets),
    "numbers to numbers": _build_majority_rule(lambda source, target: source.isdigit() and target.isdigit()),
    "same first letter": _build_majority_rule(lambda source, target: source[:1].isalpha() and source[:1] == target[:1]),
    "to punctuation": _build_majority_rule(
        lambda _, target: not any(map(str.isalnum, target)) and _REPLACEMENT_CHARACTER not in target
    ),
}


def classify_mappings(mappings: Mappings, is_text: bool = True) -> str | None:
    """Return the name of the first rule that matches two thirds of `mappings`, or None.

    The rules compare spelling, ignoring case and surrounding spaces, and detect no semantic relation. If `is_text` is
    False, the tokens are ids, and only the rules that test equality apply.
    """
    normalized = [(_normalize_token(source), list(map(_normalize_token, targets))) for source, targets in mappings]
    min_count = MIN_MATCH_FRACTION * len(normalized)
    # All partial UTF-8 tokens decode to the replacement character, so they would match as copies of each other.
    decodable = [(source, targets) for source, targets in normalized if _REPLACEMENT_CHARACTER not in source]
    for name, rule in list(RULES.items())[: None if is_text else 1]:
        if sum(rule(source, targets) for source, targets in decodable) >= min_count:
            return name
    target_counts = Counter(
        target for _, targets in normalized for target in set(targets) if _REPLACEMENT_CHARACTER not in target
    )
    return "one fixed output" if max(target_counts.values(), default=0) >= min_count else None
