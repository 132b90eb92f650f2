"""A task whose clean and corrupt tokens do not correspond by index, with explicit index maps between them."""

from itertools import product

from circuits import PromptPair, Task

LONG_PROMPT = (5, 30, 31, 32, 6, 7, 30, 31, 32, 8, 9)
SHORT_PROMPT = (5, 40, 6, 7, 40, 8, 9)
# For each token of the first prompt, the index of its aligned token in the second. Spans are aligned at their ends.
INDEX_MAPS = {
    (LONG_PROMPT, SHORT_PROMPT): [0, 1, 1, 1, 2, 3, 4, 4, 4, 5, 6],
    (SHORT_PROMPT, LONG_PROMPT): [0, 3, 4, 5, 8, 9, 10],
}
UNALIGNED_TASK = Task(
    [
        PromptPair(LONG_PROMPT, SHORT_PROMPT, 3, 4, positions={"first": (1, 4), "second": (6, 9)}),
        PromptPair(SHORT_PROMPT, LONG_PROMPT, [[10, 11]], [[12, 13]], positions={"first": 1, "second": 4}),
    ],
    align_end=True,
)


def get_index_map(base_ids, source_ids):
    """Return the index map from `base_ids` to `source_ids`, extended over the answer tokens after both prompts."""
    is_long = base_ids[: len(LONG_PROMPT)] == LONG_PROMPT
    base_prompt, source_prompt = (LONG_PROMPT, SHORT_PROMPT) if is_long else (SHORT_PROMPT, LONG_PROMPT)
    return INDEX_MAPS[base_prompt, source_prompt] + list(range(len(source_prompt), len(source_ids)))


def remap_attention_terms(terms, query_map, key_map):
    """Reindex the source prompt's `[query, head, key, ...]` `terms` by the base prompt's tokens, in a loop."""
    remapped = terms.new_zeros(len(query_map), terms.shape[1], len(query_map), *terms.shape[3:])
    for (query, source_query), (source_key, key) in product(enumerate(query_map), enumerate(key_map)):
        remapped[query, :, min(key, query)] += terms[source_query, :, source_key]
    return remapped
