"""Builds the standard tasks for a model's tokenizer, with clean and corrupt prompts of equal token length."""

from .agreement import agreement
from .copy import copy
from .docstring import docstring
from .facts import facts
from .greater_than import GREATER_THAN_CIRCUIT, greater_than
from .ioi import IOI_CIRCUIT, IOI_TEMPLATES, ioi, ioi_long
from .templates import from_template

__all__ = [
    "GREATER_THAN_CIRCUIT",
    "IOI_CIRCUIT",
    "IOI_TEMPLATES",
    "agreement",
    "copy",
    "docstring",
    "facts",
    "from_template",
    "greater_than",
    "ioi",
    "ioi_long",
]
