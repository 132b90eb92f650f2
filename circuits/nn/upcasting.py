"""Runs a half-precision model in float32 arithmetic without allocating a float32 copy of the model."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

HALF_DTYPES = (torch.bfloat16, torch.float16)


class Float32Arithmetic(TorchDispatchMode):
    """A dispatch mode that casts each operator's half-precision tensor and dtype arguments to float32.

    Only one weight is upcast at a time. View operators and the targets of in-place operators are not cast.
    """

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator.is_view:
            return operator(*args, **kwargs)
        target_count = int(operator._schema.is_mutable)
        operands = tree_map(_upcast_argument, args[target_count:])
        return operator(*args[:target_count], *operands, **tree_map(_upcast_argument, kwargs))


def _upcast_argument(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.dtype in HALF_DTYPES else value
    return torch.float32 if isinstance(value, torch.dtype) and value in HALF_DTYPES else value
