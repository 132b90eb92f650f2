"""Exact, fast activation patching and circuit discovery on TransformerLens.

Each public name loads on first use, so that the import is fast.
"""

lazy from . import studies, tasks  # type: ignore[attr-defined]
lazy from .attention_analysis.composition import Composition, compute_composition
lazy from .attention_analysis.explain import explain_attention
lazy from .attention_analysis.explanation import AttentionExplanation
lazy from .attention_analysis.tables import HeadTables, compute_head_tables
lazy from .attribution_graph.explain import explain_prediction
lazy from .attribution_graph.graph import AttributionGraph
lazy from .attribution_graph.verification import GraphVerification
lazy from .comparison.compare import compare
lazy from .comparison.head_result import HeadComparison
lazy from .comparison.heads import compare_heads
lazy from .comparison.result import Comparison
lazy from .components import Component, Edge
lazy from .config import settings
lazy from .discovery.circuit import Circuit
lazy from .discovery.curves import Curve, explained_effect
lazy from .discovery.evaluate import evaluate
lazy from .discovery.faithfulness import Faithfulness
lazy from .discovery.mib import Graph, MIBScores, mib_scores, read_graph, write_graph
lazy from .discovery.ranking import Ranking
lazy from .discovery.search import find_circuit, learn_ranking
lazy from .discovery.submission import write_submission
lazy from .discovery.trace import Trace, trace_paths
lazy from .discovery.validation import Completeness, ShuffledSearch, completeness, shuffled_search
lazy from .engine import CrossLayerTranscoder, Dictionary, clear_cache
lazy from .explorer.factory import explore
lazy from .explorer.graph_widget import GraphExplorer
lazy from .explorer.widget import Explorer
lazy from .loading import load_model
lazy from .patching.activations import Activations, activations
lazy from .patching.attention import AttentionPatterns, attention_patterns
lazy from .patching.attribution import attribute
lazy from .patching.edits import CopyFrom
lazy from .patching.effects import Effects
lazy from .patching.generation_result import GeneratedText
lazy from .patching.intervene import intervene
lazy from .patching.intervention_result import Intervened
lazy from .patching.means import Means, compute_means
lazy from .patching.paths import patch_paths
lazy from .patching.readings import Readings
lazy from .patching.readouts import attention_between, logit_attribution, logit_lens, top_tokens
lazy from .patching.roles import Roles, head_roles
lazy from .patching.scan import scan_text
lazy from .patching.scan_result import TextScan
lazy from .patching.summary import Summary, summarize
lazy from .patching.sweep import patch
lazy from .patching.text_generation import generate_text
lazy from .prompts.metric_types import ActivationMetric, AttentionMetric, Metric
lazy from .prompts.pairs import PromptPair
lazy from .prompts.position_inference import name_positions
lazy from .prompts.task import Task
lazy from .results.report import write_report
lazy from .results.serialization import load
lazy from .sparse.gated import add_gates
lazy from .sparse.serialization import save_model
lazy from .sparse.sparsify import BoundNotMet, sparsify
lazy from .sparse.sparsity import Sparsity, sparsity

__all__ = [
    "ActivationMetric",
    "Activations",
    "AttentionExplanation",
    "AttentionMetric",
    "AttentionPatterns",
    "AttributionGraph",
    "BoundNotMet",
    "Circuit",
    "Comparison",
    "Completeness",
    "Component",
    "Composition",
    "CopyFrom",
    "CrossLayerTranscoder",
    "Curve",
    "Dictionary",
    "Edge",
    "Effects",
    "Explorer",
    "GraphExplorer",
    "Faithfulness",
    "GeneratedText",
    "Graph",
    "GraphVerification",
    "HeadComparison",
    "HeadTables",
    "Intervened",
    "MIBScores",
    "Means",
    "Metric",
    "PromptPair",
    "Ranking",
    "Readings",
    "Roles",
    "ShuffledSearch",
    "Sparsity",
    "Summary",
    "Task",
    "TextScan",
    "Trace",
    "activations",
    "add_gates",
    "attention_between",
    "attention_patterns",
    "attribute",
    "clear_cache",
    "compare",
    "compare_heads",
    "completeness",
    "compute_composition",
    "compute_head_tables",
    "compute_means",
    "evaluate",
    "explain_attention",
    "explain_prediction",
    "explained_effect",
    "explore",
    "find_circuit",
    "generate_text",
    "head_roles",
    "intervene",
    "learn_ranking",
    "load",
    "load_model",
    "logit_attribution",
    "logit_lens",
    "mib_scores",
    "name_positions",
    "patch",
    "patch_paths",
    "read_graph",
    "save_model",
    "scan_text",
    "settings",
    "shuffled_search",
    "sparsify",
    "sparsity",
    "studies",
    "summarize",
    "tasks",
    "top_tokens",
    "trace_paths",
    "write_graph",
    "write_report",
    "write_submission",
]
