"""Defines `TextScan`, the result of `scan_text`: top-activating tokens (hits) and random control tokens."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
lazy from plotly.graph_objects import Figure

from ..components import Component
from ..config.validation import check_choice, check_flag
from ..prompts.clusters import Clusters
from ..prompts.task import Task
from ..results.base import Result
from ..results.display import MAX_DISPLAY_ROWS, format_interval
from ..results.provenance import Provenance
from ..results.statistics import compute_ratio_interval
from .scan_example import ScanExample, render_examples
lazy from ..plots.scan import plot_scan

_PREVIEW_COLUMNS = ("text", "activation", "source_token", "promoted", "suppressed", "loss_change")


@dataclass(frozen=True, repr=False, eq=False)
class TextScan(Result):
    """The tokens of a corpus at which one component is most active, and random tokens as a control.

    Attributes:
        component: The head, neuron or feature.
        hits: The top tokens, in descending order of the activation's magnitude.
        control_samples: A uniform random sample of the scanned tokens, with the same measurements.
        token_count: The number of scanned tokens.
        ablation_value: The head's z, or the neuron's or feature's activation, in the ablated runs.
        provenance: The model, corpus and settings.
    """

    component: Component
    hits: tuple[ScanExample, ...]
    control_samples: tuple[ScanExample, ...]
    token_count: int
    ablation_value: Float[np.ndarray, " d"]
    provenance: Provenance

    TERMS = (
        "head",
        "logit",
        "interval",
        ("hit", "One of the tokens of the corpus at which the component is most active."),
        ("source", "The token whose value, times its attention weight, adds most to a head's output."),
    )

    @property
    def examples(self) -> pd.DataFrame:
        """A table of `hits`. `position` and `source_position` index each prompt's token ids, including any BOS."""
        return _build_frame(self.hits)

    @property
    def controls(self) -> pd.DataFrame:
        """A table of `control_samples`, with the same columns as `examples`."""
        return _build_frame(self.control_samples)

    @property
    def summary(self) -> pd.DataFrame:
        """The `mean` of each measurement over `hits` and over `control_samples`, with a 95% interval over windows."""
        frames = {"hits": self._summarize(self.hits), "controls": self._summarize(self.control_samples)}
        return pd.concat(frames, names=["sample", "measurement"])

    def to_task(self, *, answer: str = "next", control: bool = False, **settings: Any) -> Task:
        """Return an unpaired task with one prompt per element of `hits`, ending at that top-activating token.

        That token is the position `end`. For a head, the top-contributing key is the position `source`, unless BOS.

        Args:
            answer: `"next"` for the next token in the corpus or, for a head, `"source"` for the top-contributing key.
            control: Whether to use the random tokens instead of the hits.
            **settings: Other arguments of `Task`, such as `metric` or `name`.

        Returns:
            A task of token ids, in the order of `examples`. Its default metric is the answer's log-probability.

        Raises:
            ValueError: If `answer` is invalid for the component, or a setting is invalid.

        Example:
            >>> scan = circuits.scan_text(text_model, "w3 w4 w5 w6 w7", "a1.h2", k=2, ablation="zero")
            >>> effects = circuits.patch(text_model, scan.to_task(), ablation="zero", by_position=["end"])
            >>> bool(abs(effects["a1.h2@end"] - scan.examples.loss_change.mean()) < 1e-4)
            True
        """
        check_choice("answer", answer, ("next", "source") if self.component.site == "head" else ("next",))
        check_flag("control", control)
        examples = self.control_samples if control else self.hits
        answers = []
        positions = []
        for example in examples:
            source = example.source
            answers.append(example.token_ids[source.position if source and answer == "source" else -1])
            # A negative index is the same with and without BOS.
            positions.append({"source": source.position - example.position - 1} if source and not source.is_bos else {})
        settings.setdefault("name", f"{'control tokens' if control else 'hits'} of {self.component}")
        prompts = [example.token_ids[:-1] for example in examples]
        return Task.from_texts(prompts, answers=answers, positions=positions, **settings)

    def to_frame(self) -> pd.DataFrame:
        """Return `examples`."""
        return self.examples

    def to_preview_frame(self) -> pd.DataFrame:
        """Return a table with the text excerpt and main measurements of each element of `hits`."""
        return self.examples.filter(_PREVIEW_COLUMNS)

    def plot(self) -> Figure:
        """Plot the context tokens of each element of `hits`, and the loss change under ablation."""
        return plot_scan(self)

    def findings(self) -> list[str]:
        """Return sentences that compare the means over `hits` and `control_samples`, and describe the settings."""
        is_head = self.component.site == "head"
        lines = [
            f"These are the {len(self.hits)} of {self.token_count:,} tokens at which {self.component} is most active. "
            f"Its mean {'output norm' if is_head else 'activation'} is {self._compare_samples('activation')}.",
            self.describe_loss_change(),
        ]
        if is_head:
            increase_counts = [(frame.source_logprob_change > 0).sum() for frame in (self.examples, self.controls)]
            lines += [
                self._describe_source_distance(),
                "The ablation changes the log-probability of the source token by "
                f"{self._compare_samples('source_logprob_change', ' nats')}. The change is positive at "
                f"{increase_counts[0]} hits and at {increase_counts[1]} random tokens.",
            ]
        return [*lines, f"{self.provenance}."]

    def describe_loss_change(self) -> str:
        """Return a sentence with the mean loss change over `hits` and over `control_samples`."""
        ablation = "Zero" if self.provenance.ablation == "zero" else "Mean"
        comparison = self._compare_samples("loss_change", " nats")
        return f"{ablation} ablation at one token changes the next token's loss by {comparison}."

    def _repr_html_(self) -> str:
        hits = self.hits[:MAX_DISPLAY_ROWS]
        shading = "each token's fraction of the head's output" if self.component.site == "head" else "the activation"
        legend = f"The hit is outlined, and the shading is {shading}. Promotion and suppression are in direct logits."
        return render_examples(self.headline(), hits, f"{legend} {self.describe_omitted_rows(len(hits))}".strip())

    def _summarize(self, examples: Sequence[ScanExample]) -> pd.DataFrame:
        """Return the mean and interval of each measurement. The examples of one window are resampled together."""
        values = _build_frame(examples).filter(["activation", "loss_change", "source_logit", "source_logprob_change"])
        _, units = np.unique([(example.document, example.offset) for example in examples], axis=0, return_inverse=True)
        clusters = Clusters(np.stack([units, units], 1), np.zeros_like(units), (None,))
        low, high = compute_ratio_interval(values.to_numpy().T, np.ones(len(values)), self.provenance.seed, clusters)
        return pd.DataFrame({"mean": values.mean(), "low": low, "high": high})

    def _compare_samples(self, measurement: str, unit: str = "") -> str:
        """Format the mean of `measurement` over `hits` and over `control_samples`, with any confidence intervals."""
        hit_text, control_text = (
            f"{mean:.3f}{unit}" + ("" if np.isnan(low) else f" ({format_interval(low, high)})")
            for mean, low, high in self.summary.xs(measurement, level="measurement").to_numpy()
        )
        return f"{hit_text} at the hits, and {control_text} at {len(self.control_samples)} random tokens"

    def _describe_source_distance(self) -> str:
        """Describe the most frequent query-to-source token distance in `hits`, and its rate in `control_samples`."""
        hit_counts, control_counts = (
            Counter(frame.position - frame.source_position) for frame in (self.examples, self.controls)
        )
        ((distance, count),) = hit_counts.most_common(1)
        subject = "The source, the token that the head reads most,"
        if 2 * count <= len(self.hits):
            return f"{subject} is {min(hit_counts)} to {max(hit_counts)} tokens before the hit."
        location = {0: "the token itself", 1: "the previous token"}.get(distance, f"{distance} tokens earlier")
        return f"{subject} is {location} at {count} hits and at {control_counts[distance]} random tokens."


def _build_frame(examples: Sequence[ScanExample]) -> pd.DataFrame:
    return pd.DataFrame([example.to_row() for example in examples]).rename_axis("example")
