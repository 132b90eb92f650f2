"""`GeneratedText`, the result type of `generate_text`."""

from dataclasses import dataclass
from typing import Any

import pandas as pd
lazy from plotly.graph_objects import Figure

from ..prompts.sequences import count_common_prefix
from ..results.base import Result
from ..results.display import MAX_DISPLAY_ROWS
from ..results.provenance import Provenance
lazy from ..plots.generation import plot_generated_text


@dataclass(frozen=True, repr=False, eq=False)
class GeneratedText(Result):
    """The completions that `generate_text` generated for each prompt, with and without activation edits.

    If there are several edit variants, `texts` and `token_ids` have a leading axis indexed like `labels`. If there are
    no edits, they equal `baseline_texts` and `baseline_token_ids`. The end-of-sequence token is included in the token
    ids and excluded from the decoded text.

    Attributes:
        labels: The label of each variant. It is empty for a single set of edits.
        edits: The description of each variant's edits.
        prompts: The text of each prompt. For a chat, it is the last user turn.
        run_texts: The completion of each prompt: for the unedited run, and then for each variant.
        run_token_ids: The token ids of each completion in `run_texts`.
        run_tokens: The text of each token in `run_token_ids`.
        stop_ids: The token ids that terminate generation.
        provenance: The model, prompts and settings of the call.

    Example:
        >>> variants = {"head": {"a1.h2": "zero"}, "MLP": {"m0": "zero"}}
        >>> result = circuits.generate_text(text_model, "w3 w4", variants, max_new_tokens=4)
        >>> result.to_frame().index.tolist()
        [('head', 0), ('MLP', 0)]
    """

    labels: tuple[Any, ...]
    edits: tuple[str, ...]
    prompts: tuple[str, ...]
    run_texts: tuple[tuple[str, ...], ...]
    run_token_ids: tuple[tuple[tuple[int, ...], ...], ...]
    run_tokens: tuple[tuple[tuple[str, ...], ...], ...]
    stop_ids: tuple[int, ...]
    provenance: Provenance
    TERMS = ("head", "MLP", "position")

    @property
    def texts(self) -> Any:
        """The decoded completion of each prompt, generated with the edits applied."""
        return self.run_texts[1:] if self.labels else self.run_texts[-1]

    @property
    def token_ids(self) -> Any:
        """The generated token ids of each completion in `texts`."""
        return self.run_token_ids[1:] if self.labels else self.run_token_ids[-1]

    @property
    def baseline_texts(self) -> tuple[str, ...]:
        """The decoded completion of each prompt, generated without edits."""
        return self.run_texts[0]

    @property
    def baseline_token_ids(self) -> tuple[tuple[int, ...], ...]:
        """The generated token ids of each completion in `baseline_texts`."""
        return self.run_token_ids[0]

    def describe_variants(self) -> list[str]:
        """Return the description of each variant's edits, prefixed with its entry in `labels`, if any."""
        prefixes = [f"[{label}] " for label in self.labels] or [""] * len(self.edits)
        return [prefix + description for prefix, description in zip(prefixes, self.edits, strict=True)]

    def __repr__(self) -> str:
        """Format one completion per line, because a table of completions would exceed the terminal width."""
        run_labels = ["unedited", *(map(str, self.labels) if self.labels else ["edited"] * len(self.edits))]
        label_width = max(map(len, run_labels))
        lines = []
        for prompt, *texts in zip(self.prompts, *self.run_texts, strict=True):
            lines.append(repr(prompt))
            lines += [f"  {label:<{label_width}}  {text!r}" for label, text in zip(run_labels, texts, strict=True)]
        if len(lines) > MAX_DISPLAY_ROWS:
            lines[MAX_DISPLAY_ROWS:] = ["The other replies are in to_frame()."]
        return "\n".join([*self.headline(), *lines])

    def to_frame(self) -> pd.DataFrame:
        """Return one row per variant and prompt, with the unedited and the edited completion.

        `shared_tokens` is the length of their common token prefix. `finished` is True if the edited completion ended
        at an end-of-sequence token, and False if it was truncated at `max_new_tokens`.
        """
        frames = []
        for run_index in range(bool(self.edits), len(self.run_texts)):
            run_ids = self.run_token_ids[run_index]
            columns: dict[str, Any] = {"prompt": self.prompts, "baseline": self.baseline_texts}
            if self.edits:
                id_pairs = list(zip(run_ids, self.baseline_token_ids, strict=True))
                columns["text"] = self.run_texts[run_index]
                columns["changed"] = [ids != baseline_ids for ids, baseline_ids in id_pairs]
                columns["shared_tokens"] = [count_common_prefix(*id_pair) for id_pair in id_pairs]
            else:
                columns["text"] = columns.pop("baseline")
            columns["finished"] = [ids[-1] in self.stop_ids for ids in run_ids]
            frames.append(pd.DataFrame(columns).rename_axis("index"))
        return pd.concat(frames, keys=self.labels, names=["variant"]) if self.labels else frames[0]

    def to_preview_frame(self) -> pd.DataFrame:
        return self.to_frame().filter(["prompt", "baseline", "text"])

    def plot(self, prompt: int = 0) -> Figure:
        """Plot the completions of the prompt at index `prompt`, highlighting where each diverges from the baseline."""
        if not (isinstance(prompt, int) and -len(self.prompts) <= prompt < len(self.prompts)):
            raise ValueError(f"prompt is {prompt!r}, but it must be an index from 0 to {len(self.prompts) - 1}.")
        return plot_generated_text(self, prompt)

    def findings(self) -> list[str]:
        if not self.edits:
            return ["Replies of the unedited model.", f"{self.provenance}."]
        is_changed = self.to_frame()["changed"]
        edits = f"{len(self.labels)} variants, such as {self.edits[-1]}" if self.labels else self.edits[0]
        summary = f"{edits}. The edits changed {is_changed.sum()} of {len(is_changed)} replies."
        return [summary, f"{self.provenance}."]
