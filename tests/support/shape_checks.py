"""A pytest plugin that checks every jaxtyping shape in the package, on each call and each new dataclass.

Only arrays are checked, because tests pass other invalid values deliberately and expect the package's errors.
"""

import ast
import contextlib
import dataclasses
import functools
import sys
import types
import typing
from collections.abc import Mapping, Sequence
from importlib.machinery import PathFinder, SourceFileLoader

from jaxtyping import AbstractArray, jaxtyped

CHECKERS_BY_CODE_ID = {}  # each checker references its code object, so no id is reused


def has_shapes(hint):
    is_array = isinstance(hint, type) and issubclass(hint, AbstractArray)
    return is_array or any(map(has_shapes, typing.get_args(hint)))


def matches_hint(value, hint):
    origin, type_arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        # An array must match one of the union's array types. Any other value requires a non-array type in it.
        return any(
            matches_hint(value, member_type)
            for member_type in type_arguments
            if has_shapes(member_type) or not hasattr(value, "shape")
        )
    if origin is tuple and ... not in type_arguments:
        return len(value) == len(type_arguments) and all(map(matches_hint, value, type_arguments, strict=True))
    if origin in (tuple, list, Sequence):
        return all(matches_hint(item, type_arguments[0]) for item in value)
    if origin in (dict, Mapping):
        return all(matches_hint(item, type_arguments[1]) for item in value.values())
    return isinstance(value, hint) if origin is None and has_shapes(hint) else True


def get_signature(value):
    """Return the type, dtype and shape of `value`, which determine the result of `matches_hint`."""
    if hasattr(value, "shape"):
        return type(value), getattr(value, "dtype", None), tuple(value.shape)
    if isinstance(value, tuple | list):
        return tuple(map(get_signature, value))
    return get_signature(list(value.values())) if isinstance(value, Mapping) else type(value)


class ShapeChecker:
    """Checks the calls of one function definition. The closures that a nested definition creates share one checker."""

    def __init__(self, function):
        self.name = function.__qualname__
        self.code = function.__code__
        self.parameters = self.code.co_varnames[: self.code.co_argcount]
        self.array_hints = None  # until the annotations are evaluated
        self.validated_signatures = set()

    def evaluate_annotations(self, function):
        self.array_hints = {name: hint for name, hint in function.__annotations__.items() if has_shapes(hint)}

    def check_call(self, args, kwargs, result):
        arguments = dict(zip(self.parameters, args, strict=False)) | kwargs | {"return": result}
        signatures = tuple([(name, get_signature(arguments[name])) for name in self.array_hints if name in arguments])
        if signatures not in self.validated_signatures:  # most calls repeat an earlier one's shapes
            with jaxtyped("context"):  # within one call, an axis of one name has one size
                for name, _ in signatures:
                    self.check_value(name, arguments[name])
            self.validated_signatures.add(signatures)

    def check_value(self, name, value):
        if not matches_hint(value, self.array_hints[name]):
            actual = f"{getattr(value, 'dtype', type(value))} {tuple(getattr(value, 'shape', ()))}"
            raise AssertionError(f"{self.name}: {name} is {actual}, which does not match {self.array_hints[name]}")


def uses_lazy_imports(function):
    """Return whether evaluating the annotations of `function` would resolve a lazy import."""
    names = function.__annotate__.__code__.co_names if function.__annotate__ else ()
    return any(isinstance(function.__globals__.get(name), types.LazyImportType) for name in names)


def wrap_function(function, checker):
    @functools.wraps(function)
    def call_with_checks(*args, **kwargs):
        result = function(*args, **kwargs)
        if checker.array_hints is None:
            checker.evaluate_annotations(function)
        if checker.array_hints:
            checker.check_call(args, kwargs, result)
        return result

    return call_with_checks


def add_shape_checks(target):
    """Wrap the function `target`, or a dataclass's constructor, so that it checks annotated array shapes.

    A function without array annotations is returned unchanged, which saves a call. Annotations that contain a lazy
    import or a forward reference are evaluated after the first call.
    """
    if isinstance(target, type):
        if dataclasses.is_dataclass(target):
            target.__init__ = wrap_function(target.__init__, ShapeChecker(target.__init__))
        return target
    if (checker := CHECKERS_BY_CODE_ID.get(id(target.__code__))) is None:
        checker = CHECKERS_BY_CODE_ID[id(target.__code__)] = ShapeChecker(target)
        if not uses_lazy_imports(target):
            with contextlib.suppress(NameError):
                checker.evaluate_annotations(target)
    return target if checker.array_hints == {} else wrap_function(target, checker)


class ShapeCheckingLoader(SourceFileLoader):
    """Apply `add_shape_checks` to each function and class. jaxtyping 0.3's own import hook fails on Python 3.15."""

    def get_code(self, name):
        tree = ast.parse(self.get_source(name))
        for node in list(ast.walk(tree)):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                decorator = ast.parse("__import__('shape_checks').add_shape_checks", mode="eval").body
                for child in ast.walk(decorator):
                    ast.copy_location(child, node)
                # A function is wrapped before its other decorators see it, and a class once it is a dataclass.
                node.decorator_list.insert(0 if isinstance(node, ast.ClassDef) else len(node.decorator_list), decorator)
        return compile(tree, self.path, "exec")


class ShapeCheckingFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        spec = PathFinder.find_spec(name, path, target) if name.startswith("circuits.") else None
        if spec is not None:
            spec.loader = ShapeCheckingLoader(name, spec.origin)
        return spec


sys.meta_path.insert(0, ShapeCheckingFinder)
