"""Applies several ablations or user-supplied edit functions in one run.

1. Parse `edits` into variants. A variant is an ordered list of edits that are applied in the same run.
2. Merge the variants into one intervention, with a patch for each distinct edit and a mask row for each variant.
3. Evaluate the unedited run and every variant, with autograd if an edit's output requires a gradient.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from ..components import Direction
from ..engine import ActivationSource, TaskRunner, distributed, enforce_full_precision
from ..metrics.model_output import ModelOutput
from ..prompts.task import Task
from ..prompts.tokenization import Tokenizer
from ..results.gap_validation import check_base_gap, check_gap_on_first_batch
from ..results.provenance import Provenance
from .edit_functions import EditFunction
from .edited_task import EditedTask, get_next_token_indices
from .edits import Variant, parse_edits
from .intervention_builder import VARIANT_BLOCK_SIZE
from .intervention_result import Intervened
from .sweep import resolve_direction

PREDICTION_COUNT = 5  # the number of top next-token predictions that are stored


@enforce_full_precision
def intervene(
    model: Any,
    task: Task,
    edits: Any,
    *,
    direction: Direction = "noise",
    dictionaries: Any = None,
    shown: int = 0,
    seed: int = 0,
) -> Intervened:
    """Run the prompts of `task` with several `edits` applied together.

    An edit is an ablation of `patch`, such as `"corrupt"` (the value from the pair's other prompt) or `"zero"`,
    `CopyFrom(position)`, or a function `edit(value, other)`. Both arguments are `[token, width]`, and `other` is the
    same activation in the other prompt's run. A third parameter, `pair`, receives each token's pair index. The function
    must treat each token independently, which is checked on test inputs before the run.

    The value of a link, such as `a9.h9@end<-IO`, is its term of the head's output z. The value of an edge, such as
    `a5.h5->a8.h6<v>`, is its source's output to the residual stream, and only its reader receives the change.

    Args:
        model: A TransformerLens model.
        task: The prompt pairs and the metric.
        edits: A dict from names of components, links or edges to edits, such as `{"a9.h9@end": "zero", "r8": steer}`.
            A list of names applies the task's default ablation to each. A list of dicts, or a dict of dicts by label,
            runs each dict as a variant.
        direction: `"noise"` edits the clean run. `"denoise"` edits the corrupt run, so `other` is the clean value.
        dictionaries: A mapping from host site to dictionary, as in `{"r8": sae}`. Edits of features require it.
        shown: The index of the pair whose top next-token predictions are stored.
        seed: The seed for the bootstrap intervals, and for resample ablation.

    Returns:
        The metric on each pair, and its change as a fraction of the clean-to-corrupt gap, or in the metric's units if
        there are no corrupt prompts. If an edit uses tensors that require gradients, `scores` and `effect` are
        differentiable with respect to them.

    Raises:
        ValueError: If a name or an edit is invalid, an edit function mixes tokens, the gap is zero, the metric is
            upstream of all edits, or an edit or `direction` needs corrupt prompts that `task` lacks.

    Example:
        >>> result = circuits.intervene(model, task, {"a0.h1": lambda value, other: (value + other) / 2})
        >>> round(result.effect, 1)
        0.5
    """
    parsed = parse_edits(edits, task)
    edit_kinds = parsed.edit_kinds
    for ablation in sorted(edit_kinds - {"none"}) or ["corrupt"]:
        direction = resolve_direction(direction, ablation, "noise", task)  # type: ignore[arg-type]
    edited_task = EditedTask.from_model(model, task, parsed, dictionaries, seed)
    runner = edited_task.runner
    if not (isinstance(shown, int) and 0 <= shown < len(task)):
        raise ValueError(f"shown is {shown!r}, but it must be a pair index from 0 to {len(task) - 1}.")
    if parsed.members:
        runner.check_metric_is_downstream(map(edited_task.builder.get_changed_site, parsed.members))
    check_gap_on_first_batch(runner, edited_task.list_read_sites())

    base_run = ActivationSource.CLEAN if direction == "noise" else ActivationSource.CORRUPT
    evaluator = _VariantEvaluator(edited_task, base_run, shown)
    measurements = evaluator.measure_variants([[], *parsed.variants])  # the first variant is the unedited run
    check_base_gap(runner)

    provenance = Provenance.from_runner(runner, direction, edit_kinds.pop() if len(edit_kinds) == 1 else "none", seed)
    clean, corrupt = runner.get_baseline_metrics()
    shown_pair = runner.encoded_pairs[shown]
    return Intervened(
        labels=parsed.labels,
        edits=parsed.descriptions,
        scores=measurements[1:, :, 0] if parsed.labels else measurements[1, :, 0],
        clean=clean,
        corrupt=corrupt,
        prompt=Tokenizer(model).format_tokens(shown_pair.get_prompt(base_run.side), shown_pair.preamble_length),
        top=tuple(evaluator.decode_predictions(variant_rows[shown]) for variant_rows in measurements.detach()),
        provenance=provenance,
        shown=shown,
    )


@dataclass
class _VariantEvaluator:
    """Evaluates variants of `base_run`.

    Each measurement is a row: the metric, then the probabilities and the token ids of the top predictions. The
    prediction columns are zero except for the pair at `shown_index`.
    """

    edited_task: EditedTask
    base_run: ActivationSource
    shown_index: int

    @property
    def runner(self) -> TaskRunner:
        return self.edited_task.runner

    def measure_variants(self, variants: Sequence[Variant]) -> Float[Tensor, "variant pair column"]:
        """Return the measurement row of each of `variants` on each pair, with autograd if an edit requires it."""
        variants = self.edited_task.wrap_functions(variants)
        build_intervention = partial(self.edited_task.builder.build_intervention, self.base_run)
        functions = [edit for variant in variants for _, edit in variant if isinstance(edit, EditFunction)]

        def requires_autograd() -> bool:
            # The flag is all-reduced, since all processes must take the same branch, even those with no pairs.
            return bool(distributed.all_reduce_sum(torch.tensor(any(function.requires_grad for function in functions))))

        if not requires_autograd():
            measurements = self.runner.evaluate_variants(
                variants, build_intervention, self._measure_output, "Intervening", VARIANT_BLOCK_SIZE
            )
            if not requires_autograd():  # an edit can require a gradient on real tokens but not on the test inputs
                return torch.from_numpy(measurements).float()
        for function in functions:
            function.retains_graph = True
        return self.runner.run_with_autograd(build_intervention(variants), self._measure_output)

    def decode_predictions(self, row: Float[Tensor, " column"]) -> tuple[tuple[str, float], ...]:
        """Return the (token text, probability) tuples in the measurement `row`."""
        probabilities, token_ids = row[1:].chunk(2)
        tokens = Tokenizer(self.runner.model).decode_tokens(token_ids.long().tolist())
        return tuple(zip(tokens, probabilities.tolist(), strict=True))

    def _measure_output(self, output: ModelOutput) -> Float[Tensor, "case column"]:
        """Compute the measurement row of each prompt in `output`."""
        metric_values = self.runner.compute_metric(output)
        prediction_count = min(PREDICTION_COUNT, output.readout.vocabulary_size)
        predictions = metric_values.new_zeros(len(metric_values), 2 * prediction_count)
        shown_pair = self.runner.task[self.shown_index]
        if rows := [row for row, pair in enumerate(output.pairs) if pair == shown_pair]:
            with torch.no_grad():
                logits = output.readout.select(get_next_token_indices(self.runner, output)[rows]).logits
                probabilities, token_ids = logits.softmax(-1).topk(prediction_count)
                predictions[rows] = torch.cat([probabilities, token_ids], 1).to(predictions)
        return torch.cat([metric_values[:, None], predictions], 1)
