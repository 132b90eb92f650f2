"""Trains a sparse-attention model from a dense model.

1. Validate the settings, and select the training half of each rehearsal task.
2. Read or sample the text, and hold out its end.
3. Mine counterfactual pairs if requested, and run the `Trainer`, resuming from a checkpoint if one exists.
4. Merge the selected adapter into a copy of the model, and attach its gates and metadata.
"""

import math
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import asdict, fields, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..config.notes import collect_notes
from ..config.validation import check_count, check_flag
from ..engine import ModelRuntime, copy_model, distributed, enforce_full_precision
from ..io.storage import compute_digest, lock_directory
from ..metrics.validation import check_metric
from ..models.introspection import FastPathUnavailableError, list_modules
from ..prompts.corpus import resolve_context_length
from ..prompts.overlap import compute_pair_digest
from ..prompts.splits import split_sorted_pairs
from ..prompts.task import Task
from .adapters import Adapter
from .controller import TrainingState
from .gated import (
    SparseModelMetadata,
    apply_adapter_and_gates,
    check_dense_model,
    create_metadata,
    get_sparse_metadata,
    is_base_model,
)
from .mining import mine_pairs
from .rehearsal import RehearsalTask
from .sampling import MAX_TOKENS, insert_repeated_ngrams
from .training import Trainer, format_evaluation
from .training_config import TrainingConfig
from .training_data import (
    MOTIF_STRIDE,
    count_required_tokens,
    load_or_create_tensor,
    read_corpus,
    read_run_digest,
    sample_corpus,
    split_held_out_windows,
)

REHEARSAL_DEFAULTS = {"steps": 600, "batch_size": 4}  # lower, since each step also includes task prompts
RECOMPILE_LIMIT = 64  # each combination of model, batch size and pass type compiles a separate graph


class BoundNotMet(RuntimeError):
    """Raised by `sparsify` if no checkpoint met the bounds and the target density on held-out text.

    Example:
        >>> issubclass(circuits.BoundNotMet, RuntimeError)
        True
    """


@enforce_full_precision
@torch.inference_mode(False)
def sparsify(
    model: Any,
    text: Any = None,
    *,
    max_loss_increase: float | None = None,
    max_divergence: float | None = None,
    tokens: int | None = None,
    rehearse: Task | Iterable[Task] = (),
    start: Any = None,
    checkpoint: str | PathLike[str] | None = None,
    compile: bool = False,
    **recipe: Any,
) -> Any:
    """Train a gated copy of `model` to minimize its attention density, subject to bounds on its loss and KL.

    The bounds apply to held-out text at the training context length. They do not guarantee performance on other text
    or on any task, and sparse attention does not imply smaller circuits. Use `sparsity` and `compare` to measure those.

    Args:
        model: The dense model, with unprocessed weights and on one device. It is not modified.
        text: A string, a file, a directory, `"hf:NAME[:CONFIG]"`, a table with a `text` column, a list of these, or a
            `[window, pos]` tensor of token ids. By default it is sampled from `model`. Its end is held out.
        max_loss_increase: The bound on the held-out loss increase, in nats per token. The default is 0.1, or no bound
            with `target_density`.
        max_divergence: The bound on the held-out KL from `model`, in nats per token. The default is
            `max_loss_increase`, or no bound with `objective="cross_entropy"`.
        tokens: The maximum number of tokens to read or sample.
        rehearse: Tasks to train on, with half of their templates. `compare` then uses only the other half.
        start: A sparse model with the base `model`, from which training is initialized.
        checkpoint: A directory. The same call with the same directory resumes, also with other bounds.
        compile: Whether to compile the blocks and the loss with `torch.compile`, for long runs on a GPU.
        **recipe: Hyperparameters, such as `steps`, `rank`, `target_density` and `mined_pairs`. docs/sparse.md lists
            them.

    Returns:
        The sparsest checkpoint that met the bounds, as a TransformerLens model. With `rehearse`, `mined_pairs` or
        `target_density`, the latest checkpoint that met them.

    Raises:
        BoundNotMet: No checkpoint met the bounds and the target density.
        ValueError: A setting is invalid, `model` cannot be trained, or `checkpoint` belongs to another run.

    Example:
        >>> ids = torch.arange(3, 51).view(8, 6)
        >>> sparse = circuits.sparsify(text_model, ids, steps=2, rank=2, max_loss_increase=1.0)
        >>> circuits.sparsity(sparse, ids).density < 1
        True
    """
    tasks = [rehearse] if isinstance(rehearse, Task) else list(rehearse)
    if max_loss_increase is None:
        max_loss_increase = TrainingConfig.max_loss_increase if recipe.get("target_density") is None else math.inf
    if max_divergence is None:
        max_divergence = math.inf if recipe.get("objective") == "cross_entropy" else max_loss_increase
    recipe |= {"max_loss_increase": max_loss_increase, "max_divergence": max_divergence}
    check_dense_model(model, recipe.get("gate", TrainingConfig.gate))
    config = _build_config(model, text, (REHEARSAL_DEFAULTS if tasks else {}) | recipe)
    token_count = count_required_tokens(config, is_sampled=text is None) if tokens is None else tokens
    check_count("tokens", token_count, maximum=MAX_TOKENS)
    check_flag("compile", compile)
    max_read_tokens = text.numel() if tokens is None and isinstance(text, Tensor) else token_count
    runtime = _build_training_runtime(model, config)
    directory = None if checkpoint is None else Path(checkpoint).expanduser()

    with collect_notes() as notes:
        rehearsal_tasks = [RehearsalTask.from_task(model, _select_training_split(task, config.seed)) for task in tasks]
        metadata = replace(create_metadata(model, config.gate), ramp_width=config.ramp_width)
        initial_adapter = Adapter()
        if start is not None:
            metadata, initial_adapter = _load_initial_adapter(model, metadata, start, config)
        windows = None if text is None else read_corpus(model, text, config.context, max_read_tokens)
        digest_run = partial(_compute_run_digest, metadata, config, token_count, initial_adapter, windows)
        run_digest = digest_run(rehearsal_tasks)
        if tasks and (saved_digest := read_run_digest(directory)) not in (None, run_digest):
            legacy_tasks = [
                RehearsalTask.from_task(model, _select_legacy_training_split(task, config.seed)) for task in tasks
            ]
            if digest_run(legacy_tasks) == saved_digest:
                rehearsal_tasks = legacy_tasks
                run_digest = saved_digest
        with nullcontext() if directory is None or distributed.get_rank() else lock_directory(directory):
            if windows is None:
                sample_windows = partial(sample_corpus, model, token_count, config)
                windows = load_or_create_tensor(directory, "text", run_digest, sample_windows)
            windows, held_out_windows, metadata = split_held_out_windows(windows, metadata, config)
            if text is not None and not isinstance(text, Tensor):
                insert_repeated_ngrams(windows[::MOTIF_STRIDE], config.seed)
            trainer = Trainer(runtime, windows, held_out_windows, rehearsal_tasks, config, run_digest, compile)
            state, adapter = _run_trainer(trainer, initial_adapter, directory, run_digest)
        del trainer  # release the optimizer state and the cast weights before copying the model
        metadata = _record_training_results(metadata, state, config, rehearsal_tasks)
        sparse_model = apply_adapter_and_gates(copy_model(model), metadata, adapter)
        for rehearsal_task in rehearsal_tasks:
            rehearsal_task.warn_if_gap_lost(model, sparse_model)
    metadata.notes.extend(notes)
    return sparse_model


def _build_config(model: Any, text: Any, settings: dict[str, Any]) -> TrainingConfig:
    """Return the validated config for `settings`, with `context` resolved from `model` and `text`."""
    field_names = [field.name for field in fields(TrainingConfig)]
    if unknown_names := settings.keys() - field_names:
        raise ValueError(f"There is no setting {unknown_names.pop()!r}. The settings are {', '.join(field_names)}.")
    settings = settings | {"context": resolve_context_length(model, text, settings.get("context"))}
    return TrainingConfig(**settings)


def _build_training_runtime(model: Any, config: TrainingConfig) -> ModelRuntime:
    """Return a runtime for `model`. Raise ValueError if it has no fast path, spans devices or has an unmerged LoRA."""
    runtime = ModelRuntime(model, [[token % model.cfg.d_vocab for token in range(config.context)]])
    try:
        runtime.backend.get_network()
    except FastPathUnavailableError:
        raise ValueError(f"Training requires the fast path, but model runs through {runtime.description}.") from None
    if len({weight.device for weight in model.parameters()}) > 1:
        raise ValueError("Training requires model on one device. To use several devices, launch with torchrun.")
    if any(hasattr(module, "base_layer") for module in list_modules(model)):
        raise ValueError("model has an unmerged LoRA. Call merge_and_unload before building the bridge.")
    return runtime


def _select_training_split(task: Task, seed: int) -> Task:
    """Validate `task`, and return the half of its pairs that is used for rehearsal training."""
    if not isinstance(task, Task):
        raise ValueError(f"rehearse contains {task!r}, but it must contain tasks, such as tasks.ioi(model, 512).")
    task.require_pairs("rehearse")
    task.require_answers("rehearse")
    task.require_logit_metric("rehearse")
    check_metric(task)
    return task.split((1, 1), seed=seed)[0]


def _select_legacy_training_split(task: Task, seed: int) -> Task:
    """Return the training half of `task` under the order-dependent split of checkpoints before version 0.3."""
    return task.select(split_sorted_pairs(task.pairs, (1, 1), seed, True).partitions[0])


def _load_initial_adapter(
    model: Any, metadata: SparseModelMetadata, start: Any, config: TrainingConfig
) -> tuple[SparseModelMetadata, Adapter]:
    """Validate the sparse model `start`, and return `metadata` with its training record added, and its adapter.

    The record includes the rehearsed templates, so that `compare` continues to exclude them.
    """
    start_metadata = get_sparse_metadata(start)
    rule = "start must be a model that sparsify trained from these weights, with the same gate."
    if start_metadata is not None and start_metadata.gate != metadata.gate:
        raise ValueError(f"{rule} Pass gate={start_metadata.gate!r}.")
    if start_metadata is None or not is_base_model(start_metadata, model):
        raise ValueError(rule)
    if (start_rank := start_metadata.recipe.get("rank", "no adapter")) != config.rank:
        raise ValueError(f"rank is {config.rank}, but start was not trained with this rank: it has {start_rank}.")
    if start_metadata.ramp_width != config.ramp_width:
        raise ValueError(f"ramp_width is {config.ramp_width}, but start has {start_metadata.ramp_width}. Use that.")
    metadata = replace(
        metadata,
        rehearsed=start_metadata.rehearsed,
        training_window_checksums=start_metadata.training_window_checksums,
        previous_recipes=[*start_metadata.previous_recipes, start_metadata.recipe],
    )
    return metadata, vars(start)["sparse_adapter"]


def _compute_run_digest(
    metadata: SparseModelMetadata,
    config: TrainingConfig,
    token_count: int,
    initial_adapter: Adapter,
    windows: Tensor | None,
    rehearsal_tasks: list[RehearsalTask],
) -> str:
    """Return the digest that identifies a run's checkpoint. It excludes the loss and KL bounds, which may change."""
    pair_digests = [list(map(compute_pair_digest, task.encoded_pairs)) for task in rehearsal_tasks]
    tensors = initial_adapter if windows is None else initial_adapter | {"text": windows}
    arrays = {name: tensor.cpu().numpy() for name, tensor in tensors.items()}
    return compute_digest([metadata.base_digest, config.get_digest_settings(), token_count, pair_digests], arrays)


def _run_trainer(
    trainer: Trainer, initial_adapter: Adapter, directory: Path | None, run_digest: str
) -> tuple[TrainingState, Adapter]:
    """Mine pairs if configured, run `trainer` from `initial_adapter`, and return its state and its best adapter."""
    if initial_adapter:
        trainer.student.import_adapter(initial_adapter)
    with torch._dynamo.config.patch(recompile_limit=RECOMPILE_LIMIT) if trainer.student.compiled else nullcontext():
        if trainer.config.mined_pairs:
            indices = torch.arange(len(trainer.windows))
            indices = indices[indices % MOTIF_STRIDE > 0]  # the windows without motifs
            create_pairs = partial(mine_pairs, trainer.distiller, trainer.windows, indices, trainer.config, run_digest)
            trainer.mined_pairs = load_or_create_tensor(directory, "pairs", run_digest, create_pairs)
        trainer.train(directory and directory / "checkpoint.safetensors")
    return trainer.state, trainer.best_adapter


def _record_training_results(
    metadata: SparseModelMetadata, state: TrainingState, config: TrainingConfig, rehearsal_tasks: list[RehearsalTask]
) -> SparseModelMetadata:
    """Return `metadata` with the results in `state`. Raise `BoundNotMet` if no evaluation met the constraints."""
    if state.best_evaluation is None:
        limits = {name: getattr(config, name) for name in ("max_loss_increase", "max_divergence", "target_density")}
        constraints = [f"{name} is {value}" for name, value in limits.items() if value not in (None, math.inf)]
        raise BoundNotMet(
            f"No model met the bounds on held-out text: {' and '.join(constraints)}, and the last evaluation has "
            f"{format_evaluation(state.history[-1])}. Increase steps, pass more text, or relax the bounds."
        )
    rehearsed = dict(metadata.rehearsed)
    for rehearsal_task in rehearsal_tasks:
        name = rehearsal_task.task.name
        # `compare` excludes pairs by these keys.
        keys = {pair.template or compute_pair_digest(pair) for pair in rehearsal_task.encoded_pairs}
        rehearsed[name] = sorted({*rehearsed.get(name, ()), *keys})
    return replace(
        metadata, recipe=asdict(config), held_out=state.best_evaluation, history=state.history, rehearsed=rehearsed
    )
