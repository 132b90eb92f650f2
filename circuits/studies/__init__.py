"""Reproductions of four published analyses of attention heads, and a chart of head categories by depth."""

lazy from .depth import DepthChart, by_depth
lazy from .examples import Example
lazy from .filler import AttentionProfile, attention_profile
lazy from .function_data import function_examples
lazy from .head_importance import Importance, importance
lazy from .question_saliency import saliency
lazy from .questions import Question, fact_questions
lazy from .saliency_result import Saliency
lazy from .vocabulary import VocabularyMaps, vocabulary_maps

__all__ = [
    "AttentionProfile",
    "DepthChart",
    "Example",
    "Importance",
    "Question",
    "Saliency",
    "VocabularyMaps",
    "attention_profile",
    "by_depth",
    "fact_questions",
    "function_examples",
    "importance",
    "saliency",
    "vocabulary_maps",
]
