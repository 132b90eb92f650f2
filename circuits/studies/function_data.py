"""The default dataset of `importance`: model-labelled prompt templates for eight cognitive functions."""

from random import Random
from typing import Any

from ..prompts.word_lists import NAMES
from . import word_pairs
from .examples import Example

_TEMPLATES = {
    "retrieval": """
        {A} has a {color} {thing} and {B} has a {color2} {thing2}. The color of the {thing} is|{color}
        The {thing} is in the {place}, and the {thing2} is in the {place2}. Where is the {thing2}? In the|{place2}
        Room {x} belongs to {A}. Room {y} belongs to {B}. Room {x} belongs to|{A}
        Name: {A}. City: {city}. Age: {big}. The city on this form is|{city}
        The password is {thing}. Keep it safe, {A}. Again, the password is|{thing}
        {A} bought {x} apples and {y} pears. The number of pears was|{y}
        We met {A} on {day} and {B} later. The day we met {A} was|{day}
        The list reads: {thing}, {place}, {color}. The last word in it is|{color}""",
    "knowledge recall": """
        The capital of {capital[0]} is|{capital[1]}
        The main language of {language[0]} is|{language[1]}
        {continent[0]} lies on the continent of|{continent[1]}
        The state capital of {state[0]} is|{state[1]}
        Q: In which country is {town[0]}? A: It is in|{town[1]}
        In {currency[0]}, people pay with the|{currency[1]}
        The {maker[0]} is a product of|{maker[1]}
        {A} looked it up: {capital[1]} is the capital of|{capital[0]}""",
    "semantic understanding": """
        The opposite of {antonym[0]} is|{antonym[1]}
        Another word for "{synonym[0]}" is|{synonym[1]}
        The word "{kind[0]}" names a kind of|{kind[1]}
        {A} called the film {mood[0]}. The sentiment of that review is|{mood[1]}
        To say "{synonym[1]}" means much the same as to say|{synonym[0]}
        Q: Which word means the reverse of {antonym[1]}? A:|{antonym[0]}
        Of {thing} and {kind[0]}, the one that is a {kind[1]} is|{kind[0]}
        "The {thing} was {mood[0]}" has a tone that is|{mood[1]}""",
    "syntactic understanding": """
        The plural of {plural[0]} is|{plural[1]}
        Today they {past[0]}, and yesterday they|{past[1]}
        Choose is or are: The {plural[1]} near the {place}|are
        In "{A} thanked {B}", the subject is|{A}
        In "The {color} {thing} fell", the adjective is|{color}
        The comparative form of {comparative[0]} is|{comparative[1]}
        "{A} found the {thing}" in the passive: The {thing} was found by|{A}
        Q: What is the verb in "{A} {past[1]} in the {place}"? A:|{past[1]}""",
    "math calculation": """
        {big} + {x} =|{sum}
        {x} times {y} equals|{product}
        {A} had {big} coins and lost {x}. Now {A} has|{difference}
        Q: What is {product} divided by {y}? A:|{x}
        Twice {big} is|{double}
        There are {x} boxes with {y} pens each. The total number of pens is|{product}
        Subtracting {x} from {big} leaves|{difference}
        {A} is {big} years old. In {x} years, {A} will be|{sum}""",
    "inference": """
        {A} {trade[0]} for a living, so {A} is probably a|{trade[1]}
        {A} {sign[0]}. {A} must be|{sign[1]}
        {A} saw a {color} {thing}, then a {color} {thing2}. The next object will likely be|{color}
        Every {day} so far, {A} went to the {place}. Next {day}, expect {A} at the|{place}
        Q: {A} {sign[0]}. How does {A} seem? A:|{sign[1]}
        The neighbor {trade[0]} every {day}. We can guess that the neighbor works as a|{trade[1]}
        {A} left with the {thing}, and now it is broken. The likely culprit is|{A}
        {A}'s coat and bag are still in the {place}, which suggests that {A} is in the|{place}""",
    "logical reasoning": """
        {A} is taller than {B}, and {B} is taller than {C}. The shortest is|{C}
        Every {thing} is {color}. This is a {thing}. Therefore it is|{color}
        The {thing} is in the {place} or the {place2}. It is not in the {place}. So it is in the|{place2}
        If it is {day}, {A} is in the {place}. It is {day}. Thus {A} is in the|{place}
        No {thing} is {color}. Q: Can some {thing} be {color}? A:|No
        {A} arrived after {B}, but before {C}. The first to arrive was|{B}
        Exactly one of {A} and {B} is lying, and {A} tells the truth. The liar is|{B}
        Whoever has a {thing} has a {thing2}. {A} has no {thing2}. It follows that {A} has no|{thing}""",
    "decision-making": """
        The {thing} costs ${x} and the {thing2} costs ${big}. To save money, buy the|{thing}
        The {place} is {big} minutes away and the {place2} {x}. In a hurry, go to the|{place2}
        {A} scored {x} and {B} scored {big}. The one to hire is|{B}
        {A} loves {color} and hates {color2}. Which paint should we pick? The|{color}
        Options: a broken {thing} or a new {thing2}. The best choice is the|{thing2}
        The {place} is flooded, and the {place2} is dry. We should sleep in the|{place2}
        Q: {A} offers ${big} and {B} offers ${x}. Whose offer should I accept? A:|{A}
        {A} is busy on {day} and free on {day2}. Let us book the meeting for|{day2}""",
}
_EXAMPLES_PER_TEMPLATE = 16
_WORD_SLOTS = {
    "A B C": NAMES,
    "color color2": "red blue green yellow black white purple brown pink gray",
    "thing thing2": "lamp chair bike kettle hat clock drum basket camera ladder mirror rope",
    "place place2": "kitchen garden garage library attic office barn cellar hall studio",
    "day day2": "Monday Tuesday Wednesday Thursday Friday Saturday Sunday",
    "city": " ".join(word_pairs.CITIES),
}
_PAIR_SLOTS = {
    "capital": word_pairs.CAPITALS,
    "language": word_pairs.LANGUAGES,
    "continent": word_pairs.CONTINENTS,
    "state": word_pairs.STATE_CAPITALS,
    "town": word_pairs.CITIES,
    "currency": word_pairs.CURRENCIES,
    "maker": word_pairs.MANUFACTURERS,
    "antonym": word_pairs.ANTONYMS,
    "synonym": word_pairs.SYNONYMS,
    "kind": word_pairs.HYPERNYMS,
    "plural": word_pairs.PLURALS,
    "past": word_pairs.PAST_TENSES,
    "comparative": word_pairs.COMPARATIVES,
    "trade": word_pairs.OCCUPATIONS,
    "sign": word_pairs.SYMPTOMS,
    "mood": dict.fromkeys(("superb", "lovely", "brilliant", "charming"), "positive")
    | dict.fromkeys(("awful", "dull", "dreadful", "ugly"), "negative"),
}


def function_examples(seed: int = 0) -> list[Example]:
    """Generate 128 distinct examples for each of the eight functions of Ma et al., from 8 templates per function.

    A language model wrote the templates and word lists, so the data is model-labelled. The vocabulary alone partly
    predicts the label.

    Args:
        seed: The seed for sampling the slot values.

    Returns:
        1,024 examples. Each one's `group` is its template.

    Example:
        >>> examples = circuits.studies.function_examples()
        >>> len(examples), examples[0].function
        (1024, 'retrieval')
    """
    rng = Random(seed)
    examples = []
    for function, templates in _TEMPLATES.items():
        for template in map(str.strip, templates.strip().splitlines()):
            answers: dict[str, str] = {}  # keyed by prompt, to remove duplicates
            for _ in range(100 * _EXAMPLES_PER_TEMPLATE):
                prompt, answer = template.format(**_sample_slot_values(rng)).split("|")
                answers[prompt] = answer
                if len(answers) == _EXAMPLES_PER_TEMPLATE:
                    break
            examples += [Example(prompt, answer, function, group=template) for prompt, answer in answers.items()]
    return examples


def _sample_slot_values(rng: Random) -> dict[str, Any]:
    """Sample a value for each template slot. Slots that share a word list get distinct words."""
    values: dict[str, Any] = {slot: rng.choice(list(pairs.items())) for slot, pairs in _PAIR_SLOTS.items()}
    for slots, words in _WORD_SLOTS.items():
        slot_names = slots.split()
        values.update(zip(slot_names, rng.sample(words.split(), len(slot_names)), strict=True))
    x, y = rng.sample(range(2, 10), 2)
    two_digit_number = rng.randrange(12, 60)
    return values | {
        "x": x,
        "y": y,
        "big": two_digit_number,
        "sum": two_digit_number + x,
        "difference": two_digit_number - x,
        "product": x * y,
        "double": 2 * two_digit_number,
    }
