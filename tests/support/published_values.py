"""The eight IOI prompts of TransformerLens's activation patching demo, and the effects on GPT-2 small."""

from circuits import PromptPair, Task

_TEMPLATES = [
    ("When John and Mary went to the shops,{} gave the bag to", " John", " Mary"),
    ("When Tom and James went to the park,{} gave the ball to", " James", " Tom"),
    ("When Dan and Sid went to the shops,{} gave an apple to", " Sid", " Dan"),
    ("After Martin and Amy went to the park,{} gave a drink to", " Amy", " Martin"),
]
DEMO = Task(
    [PromptPair(text.format(a), text.format(b), b, a) for text, *names in _TEMPLATES for a, b in (names, names[::-1])]
)
LOGIT_DIFFS = [3.337, 3.202, 2.709, 3.797, 1.720, 5.281, 2.601, 5.767]
# Denoising, from the demo's saved output.
SITES = {
    "head": {
        "10.7": -0.4799,
        "5.5": 0.3435,
        "8.6": 0.3186,
        "11.10": -0.2782,
        "8.10": 0.2779,
        "9.9": 0.2636,
        "7.9": 0.1922,
    },
    "q": {"10.7": -0.5129, "5.5": 0.3435, "11.10": -0.3374, "9.9": 0.2794},
    "k": {"10.7": -0.1310, "11.10": -0.1136, "5.9": 0.0395},
    "v": {"8.6": 0.3172, "8.10": 0.2727, "7.9": 0.2084, "7.3": 0.1332},
    "pattern": {"10.7": -0.5051, "5.5": 0.3435, "11.10": -0.3205, "9.9": 0.2766},
}
# Noising with MLPs recomputed, from plain torch hooks on the Hugging Face model.
PATHS = [
    (["logits"], {"9.9": 0.9217, "9.6": 0.4008, "10.7": -0.5408}),
    (["9.9<q>", "9.6<q>", "10.0<q>"], {"8.6": 0.1798, "8.10": 0.1064, "7.9": 0.0718}),
    (["7.3<v>", "7.9<v>", "8.6<v>", "8.10<v>"], {"5.5": 0.3395, "6.9": 0.1289, "3.0": 0.1186}),
]
