"""The terms that printouts, figures and reports share. The glossary summarizes docs/definitions.md."""

from collections.abc import Iterable
from typing import Any

METRIC_DESCRIPTIONS = {
    "logit_diff": "the logit difference between the correct and the wrong answer",
    "logit_margin": "the logit margin of the correct answer over the top wrong answer",
    "prob_diff": "the probability difference between the correct and the wrong answers",
    "logprob": "the log-probability of the correct answer",
    "kl": "the negative KL divergence from the clean run",
    "text_logprob": "each text's mean next-token log-probability, which is its negative loss",
}
ABLATION_PHRASES = {
    "corrupt": "take their values from the corrupt prompt",
    "mean": "are set to their means over the corrupt prompts",
    "corpus_mean": "are set to their corpus means, except at the first token",
    "resample": "take their values from another text of the task",
    "zero": "are set to zero",
    "none": "are edited",
}

GLOSSARY = {
    "head": (
        "An attention head, which moves information from earlier tokens to later ones. a9.h6, or 9.6, is head 6 of "
        "layer 9. Indices start at 0."
    ),
    "MLP": ("A layer's feed-forward block, applied to each token separately. m3 is in layer 3."),
    "neuron": ("A hidden unit of an MLP. m5.n12 is neuron 12 of layer 5."),
    "feature": ("A latent of a sparse autoencoder or transcoder trained on the model's activations."),
    "edge": (
        "A connection through the residual stream, from one component's output to a later component's input. A head "
        "has three inputs: the query (q) and key (k) determine its attention pattern, and the value (v) its output."
    ),
    "link": ("One head's attention from one query position to one key position."),
    "position": ("A named token position in each prompt. end is the last token, and other covers all unnamed tokens."),
    "circuit": (
        "A set of components or edges that is retained while the others of that type are ablated, which replaces "
        "their activations. The rest of the model runs intact and may perform much of the task. Each evaluation "
        "states its scope."
    ),
    "pair": (
        "A clean prompt, on which the model should predict the answer, and a corrupt prompt, which is minimally "
        "changed so that it should not."
    ),
    "effect": (
        "The gap is the mean metric on the clean prompts minus that on the corrupt prompts. A component's effect is "
        "the change in the metric when it is patched, divided by the gap. 1 is the entire gap, and a negative effect "
        "opposes the answer. Without corrupt prompts there is no gap, and an effect is the decrease in the metric, in "
        "its own units."
    ),
    "explained effect": (
        "A circuit's faithfulness: its mean metric, normalized so that the empty circuit is 0 and the full model is "
        "1. It exceeds 1 if the circuit omits components that suppress the answer."
    ),
    "error": (
        "The mean absolute difference between the circuit's and the full model's metric on single prompts, with the "
        "same normalization as the explained effect. It is not a standard error."
    ),
    "held-out": ("Evaluated on prompts that were not used for selection, so the estimate has no selection bias."),
    "in-sample": ("Evaluated on the prompts that were used for selection, so the estimate is optimistic."),
    "template": ("A sentence with slots, from which many prompts are generated."),
    "interval": ("A 95% bootstrap confidence interval, from low to high, over prompts from the same distribution."),
    "noising": ("Running the clean prompt with one component ablated. It tests whether the component is necessary."),
    "denoising": (
        "Running the corrupt prompt with one component patched from the clean run. It tests whether the component is "
        "sufficient."
    ),
    "logit": ("A token's unnormalized log-probability. Adding 1 multiplies its odds by about 2.7."),
    "KL": ("The Kullback-Leibler divergence of two next-token distributions, in nats. 0 means equal."),
    "cost": ("The decrease in the explained effect when one member is removed from the circuit."),
    "multiplier": (
        "The size ratio: the baseline model's circuit size divided by the other model's. Below 1, the other model "
        "needs a larger circuit."
    ),
    "density": "The fraction of a head's pairs of a query and a causally visible key whose attention gate is open.",
    "saliency": "An attention weight times the gradient of the target with respect to it, in magnitude.",
    "BOS": ("The beginning-of-sequence token."),
}
"""The definition of each term that several types of result use. A result declares its terms in `Result.TERMS`."""

_TERMS_BY_SETTING = {
    **dict.fromkeys(("head", "q", "k", "v", "pattern"), ("head",)),
    **dict.fromkeys(("logit_diff", "logit_margin"), ("logit",)),
    **dict.fromkeys(("mlp", "expert"), ("MLP",)),
    **dict.fromkeys(("edge", "path"), ("head", "MLP", "edge")),
    "node": ("head", "MLP"),
    "link": ("head", "link", "position"),
    "neuron": ("MLP", "neuron"),
    "feature": ("feature",),
    "noise": ("noising", "effect"),
    "denoise": ("denoising", "effect"),
    "kl": ("KL",),
    "held-out": ("held-out",),
    "in-sample": ("in-sample",),
}


def describe_metric(metric: str) -> str:
    """Return a sentence that defines `metric`."""
    return f"The metric is {METRIC_DESCRIPTIONS.get(metric, metric)}."


def describe_patching(direction: str, ablation: str, metric: str) -> str:
    """Describe the intervention and `metric`. Return `""` unless `direction` is `"noise"` or `"denoise"`."""
    if direction == "noise":
        return f"Components of the clean run {ABLATION_PHRASES[ablation]}. {describe_metric(metric)}"
    if direction == "denoise":
        phrase = ABLATION_PHRASES[ablation].replace("corrupt", "clean")
        return f"Components of the corrupt run {phrase}. {describe_metric(metric)}"
    return ""


def list_setup_terms(kinds: Iterable[Any], provenances: Iterable[Any]) -> list[str]:
    """Return the glossary terms implied by `kinds` and by the settings in `provenances`.

    Args:
        kinds: The result's level, site and sample. Values that imply no term are ignored.
        provenances: The result's provenances.
    """
    settings = [kind for kind in kinds if isinstance(kind, str)]
    terms = []
    for provenance in provenances:
        terms += ["pair", "BOS"] if provenance.unit == "pairs" else ["BOS"]
        settings += [provenance.direction, provenance.metric]
        if (scope := provenance.scope) is not None:
            settings.append(scope.level)
            terms += ["circuit", "head", "MLP", "explained effect", "error"]
            terms += ["position"] if scope.positions else []
        if provenance.clusters is not None and provenance.clusters.by_template:
            terms.append("template")
    return [*(term for setting in settings for term in _TERMS_BY_SETTING.get(setting, ())), *terms]
