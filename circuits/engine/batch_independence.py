"""Checks that user code maps each row of a batch independently of the other rows.

The engine's batches depend on memory, prompt length and process count, and so would the result of code that reads
across rows. Each check uses fixed test inputs, so its outcome does not depend on the batching:

1. Run the code on a reference batch of `ROW_COUNT` rows.
2. Run it again on the same rows, with rows replaced, in reverse order, on one row, and with additional rows.
3. Report a dependence if the output for a reference row changes by more than rounding error.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from ..metrics.model_output import call_custom_metric
from ..models.validation import compute_relative_error, get_tolerance
from ..nn.sequence_batch import SequenceBatch
from ..prompts.encoding import EncodedPair
from ..prompts.task import Task
from .backends.protocol import Backend
from .forward_plan import ForwardPlan, HookSite

ROW_COUNT = 4  # the size of the reference batch
ROW_SCALES = (0.05, 1.0, 30.0, 3.0, 500.0, 0.3, 100.0, 10.0)  # a wide range, to trigger thresholds in user code
RESHAPE_TOLERANCE = 0.02  # the relative error allowed when rows move, which changes a kernel's rounding
NONDETERMINISM_REASON = "it returns different values for the same input"

RowFunction = Callable[[Int[Tensor, " row"]], Tensor]
"""Runs user code on the test rows at these indices, which are on the CPU and less than `2 * ROW_COUNT`."""


def find_batch_dependence(function: RowFunction, inputs: Tensor | None = None) -> str | None:
    """Return a description of how `function` depends on the batch, or None if it does not.

    If `function` modifies the test rows `inputs`, the tolerance is also relative to the size of that modification,
    which may be much smaller than the output.
    """
    expected = function(torch.arange(ROW_COUNT))
    signal = scale = _compute_row_norms(expected)
    if inputs is not None:
        signal = torch.minimum(signal, _compute_row_norms(expected - inputs[:ROW_COUNT]))
        scale = scale + _compute_row_norms(inputs[:ROW_COUNT])
    rounding_error = max(4 * torch.finfo(expected.dtype).eps, 1e-5) * scale
    # A scalar output, such as a logit difference, can be far smaller than the terms that determine its rounding error.
    reshape_error = RESHAPE_TOLERANCE * (signal if expected.ndim > 1 else signal.max())
    for indices, is_reshaped, reason in _iterate_test_batches():
        is_compared = indices < ROW_COUNT
        rows = indices[is_compared]
        actual = function(indices)[is_compared]
        tolerance = rounding_error + reshape_error * is_reshaped
        has_same_finite_entries = actual.isfinite().equal(expected[rows].isfinite())
        if not has_same_finite_entries or (_compute_row_norms(actual - expected[rows]) > tolerance[rows]).any():
            return reason
    return None


def sample_test_rows(*shape: int, seed: int = 0) -> Iterator[Float[Tensor, "row ..."]]:
    """Yield a tensor of signed random rows of `shape`, then its absolute value, for code that rejects negatives."""
    rows = torch.randn(len(ROW_SCALES), *shape, generator=torch.Generator().manual_seed(seed))
    rows *= torch.tensor(ROW_SCALES).view(-1, *[1] * len(shape))
    yield from (rows, rows.abs())


@torch.no_grad()
def check_metric_independence(task: Task, encoded: Sequence[EncodedPair], vocabulary_size: int, device: Any) -> None:
    """Raise `ValueError` if `task.metric` is a function whose value for one prompt depends on other prompts."""
    if not callable(metric := task.metric):
        return
    # A metric call receives answers of one length. Distinct answers reveal code that uses another row's pair.
    answer_lengths = [len(pair.answers[0]) if pair.answers else 1 for pair in encoded]
    ((answer_length, _),) = Counter(answer_lengths).most_common(1)
    candidates = [pair for pair, length in zip(task, answer_lengths, strict=True) if length == answer_length]
    distinct = list({(pair.answers, pair.wrong_answers, *pair.labels.values()): pair for pair in candidates}.values())
    pairs = [distinct[row % len(distinct)] for row in range(2 * ROW_COUNT)]
    logits = next(sample_test_rows(answer_length, vocabulary_size)).to(device)

    def compute_metric(indices: Int[Tensor, " row"]) -> Float[Tensor, " row"]:
        return call_custom_metric(metric, logits[indices], [pairs[index] for index in indices.tolist()])

    if reason := find_batch_dependence(compute_metric):
        raise ValueError(
            f"The metric {task.metric_name} must score each prompt independently, but {reason}. "
            "Compute row i from logits[i] and pairs[i] only, and reduce over the last axis, as in logits.mean(-1)."
        )


@torch.no_grad()
def check_hook_independence(backend: Backend, example: SequenceBatch, dtype: torch.dtype) -> None:
    """Raise `ValueError` if a user hook or replaced code reads across prompts. `example` holds one sequence."""
    if backend.capabilities.max_batch_size == 1:
        return
    sequences = torch.stack([example.ids[0].roll(shift) for shift in range(2 * ROW_COUNT)])

    def build_batch(indices: Int[Tensor, " row"]) -> SequenceBatch:
        return SequenceBatch.from_sequences(list(sequences[indices]), example.device)

    reference_batch = build_batch(torch.arange(ROW_COUNT))
    expected = backend.run(reference_batch, ForwardPlan()).logits
    tolerance = get_tolerance(dtype) / (10 if dtype.itemsize >= 4 else 1)
    for indices, _, reason in _iterate_test_batches():
        is_compared = indices < ROW_COUNT
        actual = backend.run(build_batch(indices), ForwardPlan()).logits
        error = compute_relative_error(actual[is_compared], expected[indices[is_compared]])
        if error > tolerance and reason != NONDETERMINISM_REASON:  # some models amplify rounding errors
            perturbed = compute_perturbed_logits(backend, reference_batch, dtype)
            tolerance = max(tolerance, 10 * compute_relative_error(perturbed, expected))
        if error > tolerance:
            raise ValueError(
                f"A hook or replaced code in the model must treat each prompt independently, but {reason}: the logits "
                f"change by {error:.1e}. Do not reduce over or index the batch axis, and sample random numbers "
                "in advance. For edits that differ by pair, use circuits.intervene."
            )


def compute_perturbed_logits(
    backend: Backend, batch: SequenceBatch, dtype: torch.dtype | None = None
) -> Float[Tensor, "output vocab"]:
    """Return the logits of `batch` with the embeddings scaled by 1 + eps, which resamples all rounding errors.

    eps is the machine epsilon of `dtype`, which defaults to the dtype of the embeddings.
    """
    plan = ForwardPlan({HookSite("resid", 0): [lambda value, _: value * (1 + torch.finfo(dtype or value.dtype).eps)]})
    return backend.run(batch, plan).logits


def _iterate_test_batches() -> Iterator[tuple[Int[Tensor, " row"], bool, str]]:
    """Yield `(row_indices, is_reshaped, failure_reason)` for each batch to compare with the reference batch."""
    rows = torch.arange(ROW_COUNT)
    yield rows, False, NONDETERMINISM_REASON
    for parity in (0, 1):
        yield rows + ROW_COUNT * (rows % 2 == parity), False, "its output for one row depends on the other rows"
    yield rows.flip(0), True, "its output depends on the order of the rows"
    for indices in (rows[-1:], torch.arange(2 * ROW_COUNT)):
        yield indices, True, "its output for one row depends on which rows are in the batch"


def _compute_row_norms(values: Tensor) -> Float[Tensor, " row"]:
    return values.double().nan_to_num(0, 0, 0).reshape(len(values), -1).norm(dim=1)
