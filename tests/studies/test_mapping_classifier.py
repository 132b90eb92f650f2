"""The rules of the default describer."""

import pytest
import tiny

from circuits import studies
from circuits.studies.mapping_classifier import classify_mappings


@pytest.mark.parametrize(
    ("mapping", "expected"),
    [
        ((" Cat", ["dog", "cat"]), "copies the token"),
        (("walk", [" walked", "run"]), "same stem"),
        (("12", ["13", " 40"]), "numbers to numbers"),
        (("\ufffd", ["\ufffd"]), None),
    ],
)
def test_rule_requires_20_of_30_matching_mappings(mapping, expected):
    unrelated_mappings = [(f"x{index}", [f"y{index}"]) for index in range(11)]
    assert classify_mappings([mapping] * 20 + unrelated_mappings[:10]) == expected
    assert classify_mappings([mapping] * 19 + unrelated_mappings) is None


def test_token_ids_do_not_match_number_rule():
    assert "numbers to numbers" not in studies.vocabulary_maps(tiny.build_model()).descriptions.values()
