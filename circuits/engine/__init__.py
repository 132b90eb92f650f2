"""Runs a model under interventions. It is the only package that handles layers, batches, hooks and devices.

Other packages import only the names below, except for `sparse`, which trains the network itself.

A patch is evaluated in these steps. docs/architecture.md explains them and defines the terms.

1. A method builds an `Intervention`: a base run, and typed patches whose masks select the activations to change. One
   intervention holds many variants, such as one per head.
2. `get_task_runner` returns a `TaskRunner`, which holds the tokenised task and the model's validated backend.
3. `TaskRunner.evaluate_variants` splits the pairs into batches, and records each batch's clean and corrupt runs once.
4. `execution/scheduler.py` finds the first layer and position that each variant changes, and packs the cases into
   microbatches.
5. `execution/executor.py` converts the masks to the hooks of a `ForwardPlan`, which the backend runs.
6. The metric reads each pass's `ModelOutput`, and returns one value per variant and pair.
"""

from ..models.bridges import build_bridge, copy_model, get_revision
from ..models.dense_loading import load_dense_model, resolve_dtype, resolve_placement
from ..models.fingerprint import compute_fingerprint
from ..models.introspection import UnsupportedOperationError, has_processed_weights
from ..nn.functional import upcast
from ..nn.low_precision import allow_low_precision
from ..nn.precision import enforce_full_precision
from ..nn.sequence_batch import PackedIndex
from ..runtime import distributed
from ..runtime.checkpoint import enable_checkpointing
from ..runtime.devices import copy_to_device
from .ablations import AblationArgument, CorpusMeans, resolve_ablation
from .batch_independence import find_batch_dependence, sample_test_rows
from .cache import clear_cache, get_task_runner
from .chunk_decoder import PADDING_ID
from .direct_path import DirectPath
from .edge_edits import build_edge_edit, check_edge_edits, get_reader_input
from .execution.batch import MeasureFn
from .execution.executor import check_gradient
from .execution.means import assign_mean_cohorts
from .execution.token_means import sum_activations
from .features.cross_layer import CrossLayerTranscoder
from .features.dictionary import Dictionary
from .forward_plan import HookFn, HookSite
from .frozen.blocks import Sources, Targets, split_edges_by_head
from .frozen.model import FrozenModel
from .heads.head_similarity import compute_head_similarities
from .heads.score_probe import ScoreProbe
from .heads.score_terms import ScoreDecomposer
from .heads.weight_circuits import WeightCircuits
from .interventions import (
    ActivationSource,
    Complement,
    EdgeGradientMask,
    EdgeReplacement,
    FunctionEdit,
    GradientMask,
    Intervention,
    NodePatch,
    PathReplacement,
    PositionCopy,
    Replacement,
    SingleStagePatch,
    build_all_node_masks,
    build_full_masks,
    build_node_masks,
    get_hook_site,
    get_residual_stream_sites,
    list_hook_sites,
    list_token_mixing_sites,
)
from .member_masks import MemberMasks
from .memory import check_free_memory, enable_search_caching
from .model_runtime import ModelRuntime
from .patched_generation import PatchedGenerator
from .position_groups import PositionGroups, PositionGroupTable, build_position_groups, locate_position
from .scope import Scope
from .sequence_runner import HookMap, SequenceRunner, build_recording_hook
from .task_runner import TaskRunner
from .token_sampler import TokenSampler
from .validation import check_links, record_example_activations
from .value_maps import ValueMaps

__all__ = [
    "AblationArgument",
    "ActivationSource",
    "Complement",
    "CorpusMeans",
    "CrossLayerTranscoder",
    "Dictionary",
    "DirectPath",
    "EdgeGradientMask",
    "EdgeReplacement",
    "FrozenModel",
    "FunctionEdit",
    "GradientMask",
    "HookFn",
    "HookMap",
    "HookSite",
    "Intervention",
    "MeasureFn",
    "MemberMasks",
    "ModelRuntime",
    "NodePatch",
    "PADDING_ID",
    "PackedIndex",
    "PatchedGenerator",
    "PathReplacement",
    "PositionCopy",
    "PositionGroupTable",
    "PositionGroups",
    "Replacement",
    "Scope",
    "ScoreDecomposer",
    "ScoreProbe",
    "SequenceRunner",
    "SingleStagePatch",
    "Sources",
    "Targets",
    "TaskRunner",
    "TokenSampler",
    "UnsupportedOperationError",
    "ValueMaps",
    "WeightCircuits",
    "allow_low_precision",
    "assign_mean_cohorts",
    "build_all_node_masks",
    "build_bridge",
    "build_edge_edit",
    "build_full_masks",
    "build_node_masks",
    "build_position_groups",
    "build_recording_hook",
    "check_edge_edits",
    "check_free_memory",
    "check_gradient",
    "check_links",
    "clear_cache",
    "compute_fingerprint",
    "compute_head_similarities",
    "copy_model",
    "copy_to_device",
    "distributed",
    "enable_checkpointing",
    "enable_search_caching",
    "enforce_full_precision",
    "find_batch_dependence",
    "get_hook_site",
    "get_reader_input",
    "get_residual_stream_sites",
    "get_revision",
    "get_task_runner",
    "has_processed_weights",
    "list_hook_sites",
    "list_token_mixing_sites",
    "load_dense_model",
    "locate_position",
    "record_example_activations",
    "resolve_ablation",
    "resolve_dtype",
    "resolve_placement",
    "sample_test_rows",
    "split_edges_by_head",
    "sum_activations",
    "upcast",
]
