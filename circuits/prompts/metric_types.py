"""Defines `Metric` and its subclasses, which state what a task measures and at which positions.

These classes hold no tensors, so that tasks and results store them. `metrics/` and the engine compute their values.
"""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any

from ..components import Component, parse_components
from ..sites import DICTIONARY_SITES, get_site_properties
from .pairs import convert_to_python_value

METRIC_NAMES = ("logit_diff", "logit_margin", "prob_diff", "logprob", "kl", "text_logprob")
ACTIVATION_SITES = ("neuron", "resid", "head", "q", "k", "v", "attn", "mlp", "input", *DICTIONARY_SITES)


class Metric:
    """The base class of metrics. A metric yields one value per prompt, which a positive effect increases.

    `Task(metric=...)` accepts an `AttentionMetric`, an `ActivationMetric`, a built-in metric's name or a function.
    `task.resolved_metric` returns any of these as a `Metric`.

    Example:
        >>> metric = task.resolved_metric
        >>> metric.name, metric.positions, metric.reads_logits
        ('logit_diff', ('answer',), True)
    """

    @property
    def name(self) -> str:
        """The label of the metric in results."""
        raise NotImplementedError

    @property
    def component(self) -> Component | None:
        """The component whose activation the metric reads, or None if it reads the logits."""
        return None

    @property
    def positions(self) -> tuple[str, ...]:
        """The names of the positions that the metric reads."""
        return ("answer",)

    @property
    def reads_logits(self) -> bool:
        """Whether the metric reads the logits. Otherwise a forward pass can stop at `component`."""
        return self.component is None

    @property
    def needs_dictionaries(self) -> bool:
        """Whether `component` is a dictionary's feature or reconstruction error."""
        return self.component is not None and get_site_properties(self.component.site).needs_dictionary

    @property
    def is_function(self) -> bool:
        """Whether the metric is user code, whose values cannot be cached between calls."""
        return False

    def serialize(self) -> str:
        """Return the text that `parse_metric` converts back to this metric."""
        return self.name


@dataclass(frozen=True)
class BuiltinMetric(Metric):
    """The metric of the logits that `identifier`, one of `METRIC_NAMES`, selects."""

    identifier: str

    @property
    def name(self) -> str:
        return self.identifier


@dataclass(frozen=True)
class FunctionMetric(Metric):
    """A user-supplied `function(logits[batch, answer_pos, vocab], pairs) -> [batch]`."""

    function: Callable[..., Any]

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "custom")

    @property
    def is_function(self) -> bool:
        return True

    def serialize(self) -> str:
        # An invalid name makes loading fail unless the function is passed, which prevents a fallback to the default.
        return f"{self.name} (a function: pass it as metric=)"


@dataclass(frozen=True, init=False, repr=False)
class AttentionMetric(Metric):
    """The attention weight of `head` from `query` to `key`, between 0 and 1.

    The weight is summed over the tokens of `key`, and averaged over the tokens of `query`. A patched forward pass
    stops at the head's layer, and the task needs no answers.

    Args:
        head: The head, such as `"a5.h5"`.
        query: The position that attends: a position name, or a token index that excludes BOS.
        key: The position that is attended to, in the same form.

    Raises:
        ValueError: `head` is not one head without a position, or `query` or `key` is not a position.

    Example:
        >>> task.replace(metric=circuits.AttentionMetric("a0.h1", "end", 0)).metric_name
        'attention of a0.h1 from end to 0'
    """

    head: Component
    query: str
    key: str

    def __init__(self, head: Any, query: str | int, key: str | int) -> None:
        parsed_head = _parse_component("head", head, ("head",))
        if parsed_head.position is not None:
            raise ValueError(f"head is {parsed_head}, but query and key set the positions. Pass {parsed_head.node}.")
        vars(self).update(head=parsed_head, query=_parse_position("query", query), key=_parse_position("key", key))

    def __repr__(self) -> str:
        return f"AttentionMetric({str(self.head)!r}, {self.query!r}, {self.key!r})"

    @property
    def name(self) -> str:
        return f"attention of {self.head} from {self.query} to {self.key}"

    @property
    def component(self) -> Component:
        return Component("pattern", self.head.layer, self.head.index, self.query)

    @property
    def positions(self) -> tuple[str, ...]:
        return self.query, self.key

    def serialize(self) -> str:
        return json.dumps({"type": "attention", "head": str(self.head), "query": self.query, "key": self.key})


@dataclass(frozen=True, init=False, repr=False)
class ActivationMetric(Metric):
    """The activation of a neuron or feature, or the projection of another component's activation on `direction`.

    The value is averaged over the tokens of the component's position, which is `end` by default. A patched forward
    pass stops at the component, and the task needs no answers. A feature requires `dictionaries=` in each call.

    Args:
        component: A neuron or feature, such as `"m5.n12"` or `"r8.f3@subject"`. With `direction`, a residual stream,
            MLP, attention layer, head, query, key, value or reconstruction error, such as `"r8"` or `"a9.h9"`.
        direction: A vector with the activation's width. It is scaled to unit norm. For a head it can also have the
            width of the residual stream, and then applies to the head's output after the output projection.

    Raises:
        ValueError: `component` is invalid, or `direction` is missing, superfluous, zero or not a finite vector.

    Example:
        >>> circuits.ActivationMetric("m0.n3").name
        'activation of m0.n3@end'
        >>> circuits.ActivationMetric("r1@0", [3.0, 4.0]).unit_direction
        (0.6, 0.8)
    """

    target: Component
    direction: tuple[float, ...] | None

    def __init__(self, component: Any, direction: Any = None) -> None:
        target = _parse_component("component", component, ACTIVATION_SITES)
        is_scalar = target.site == "neuron" or get_site_properties(target.site).is_feature
        if is_scalar and direction is not None:
            raise ValueError(f"{target} has one value per token, so direction does not apply. Omit direction.")
        if not is_scalar and direction is None:
            raise ValueError(f"{target} has one vector per token. Pass direction, the vector to project it on.")
        parsed_direction = None if direction is None else _parse_direction(direction)
        vars(self).update(target=target.at(target.position or "end"), direction=parsed_direction)

    def __repr__(self) -> str:
        direction = "" if self.direction is None else f", <direction of width {len(self.direction)}>"
        return f"ActivationMetric({str(self.target)!r}{direction})"

    @property
    def name(self) -> str:
        return f"activation of {self.target}" if self.direction is None else f"projection of {self.target}"

    @property
    def component(self) -> Component:
        return self.target

    @property
    def positions(self) -> tuple[str, ...]:
        return (str(self.target.position),)

    @property
    def unit_direction(self) -> tuple[float, ...] | None:
        """`direction` divided by its Euclidean norm."""
        if self.direction is None:
            return None
        norm = math.hypot(*self.direction)
        return tuple(value / norm for value in self.direction)

    def serialize(self) -> str:
        return json.dumps({"type": "activation", "component": str(self.target), "direction": self.direction})


def resolve_metric(metric: Any) -> Metric:
    """Convert `metric`, which is a `Metric`, a built-in metric's name or a function, to a `Metric`."""
    if isinstance(metric, BuiltinMetric | FunctionMetric | AttentionMetric | ActivationMetric):
        return metric
    if isinstance(metric, type) and issubclass(metric, Metric):
        raise ValueError(f"metric is the class {metric.__name__}. Pass an instance of it.")
    if callable(metric):
        return FunctionMetric(metric)
    if not isinstance(metric, str) or metric not in METRIC_NAMES:
        raise ValueError(
            f"There is no metric {metric!r}. Use {', '.join(METRIC_NAMES)}, an AttentionMetric, an ActivationMetric "
            "or a function."
        )
    return BuiltinMetric(metric)


def parse_metric(text: Any) -> Any:
    """Return the internal metric that `Metric.serialize` wrote as `text`. Any other `text` is returned unchanged."""
    try:
        definition = json.loads(text) if isinstance(text, str) else text
    except json.JSONDecodeError:
        return text
    match definition:
        case {"type": "attention", "head": head, "query": query, "key": key}:
            return AttentionMetric(head, query, key)
        case {"type": "activation", "component": component, "direction": direction}:
            return ActivationMetric(component, direction)
    return text


def _parse_component(parameter: str, name: Any, sites: tuple[str, ...]) -> Component:
    components = parse_components(name, sites, f"a metric's {parameter}")
    if len(components) != 1:
        raise ValueError(f"{parameter} names {len(components)} components, but a metric reads exactly one.")
    return components[0]


def _parse_position(parameter: str, position: Any) -> str:
    position = convert_to_python_value(position)
    if isinstance(position, bool) or not isinstance(position, str | int) or position == "":
        raise ValueError(f'{parameter} is {position!r}, but it must be a position name such as "end", or an index.')
    return str(position)


def _parse_direction(direction: Any) -> tuple[float, ...]:
    values = convert_to_python_value(direction)
    if not isinstance(values, list | tuple) or not all(isinstance(value, Real) for value in values):
        raise ValueError(f"direction is {str(values)[:40]}, but it must be a vector with one axis.")
    if not 0 < math.hypot(*values) < math.inf:
        raise ValueError(f"direction has the norm {math.hypot(*values)}, but it must be finite and not zero.")
    return tuple(map(float, values))
