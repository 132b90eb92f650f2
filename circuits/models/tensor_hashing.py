"""Hash the contents of tensors, on the CPU or on the device that stores them."""

from collections.abc import Iterable, Iterator
from functools import cache
from itertools import groupby

import torch
import xxhash
from torch import Tensor

_CHUNK_BYTES = 2**26
_BLOCK_WORDS = 2**14  # the number of 32-bit words that are reduced to one 64-bit hash


@torch.no_grad()
def hash_tensors(tensors: Iterable[Tensor]) -> str:
    """Return a device-independent hex digest of the dtypes, shapes, memory orders and bytes of `tensors`."""
    tensors = list(tensors)
    layouts = [(tensor.dtype, tuple(tensor.shape), _get_memory_order(tensor)) for tensor in tensors]
    hasher = xxhash.xxh3_128(repr(layouts).encode())
    for chunk in _copy_chunks_to_cpu(map(_view_as_bytes, tensors)):
        hasher.update(chunk.numpy().data)
    return hasher.hexdigest()


@torch.no_grad()
def hash_tensors_on_device(tensors: list[Tensor]) -> str:
    """Return a hex digest of `tensors` that copies only block hashes to the CPU. It differs from `hash_tensors`.

    Small tensors are concatenated first, because each `_compute_block_hashes` call launches several kernels.
    """
    layouts = [(tensor.dtype, tensor.shape, tensor.stride()) for tensor in tensors]
    chunks = _concatenate_bytes(map(_view_as_bytes, tensors))
    content_digest = hash_tensors(map(_compute_block_hashes, chunks))
    return xxhash.xxh3_128_hexdigest(repr([layouts, content_digest]).encode())


def _concatenate_bytes(buffers: Iterable[Tensor]) -> Iterator[Tensor]:
    """Yield the bytes of `buffers` in order. Consecutive small buffers on one device are concatenated."""
    for (_, is_large), group in groupby(buffers, lambda buffer: (buffer.device, buffer.nbytes > _CHUNK_BYTES // 4)):
        if is_large:
            yield from group
            continue
        pending_buffers: list[Tensor] = []
        pending_bytes = 0
        for buffer in group:
            pending_buffers.append(buffer)
            pending_bytes += buffer.nbytes
            if pending_bytes >= _CHUNK_BYTES:
                yield torch.cat(pending_buffers)
                pending_buffers = []
                pending_bytes = 0
        if pending_buffers:
            yield torch.cat(pending_buffers)


def _compute_block_hashes(tensor: Tensor) -> Tensor:
    """Return the bytes of one multilinear hash per block of `tensor`, followed by any trailing partial block.

    A block's hash is the dot product of its words with fixed random coefficients, modulo 2^64. The probability that a
    modification does not change it is at most 2^-32.
    """
    buffer = _view_as_bytes(tensor)
    aligned_length = len(buffer) - len(buffer) % (4 * _BLOCK_WORDS)
    if not aligned_length or buffer.storage_offset() % 4:
        return buffer
    blocks = buffer[:aligned_length].view(torch.int32).view(-1, _BLOCK_WORDS)
    coefficients = _get_hash_coefficients(tensor.device)
    hashes = [(chunk * coefficients).sum(1) for chunk in blocks.split(_CHUNK_BYTES // (2 * _BLOCK_WORDS))]
    return torch.cat([torch.cat(hashes).view(torch.uint8), buffer[aligned_length:]])


@cache
def _get_hash_coefficients(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(-(2**63), 2**63 - 1, (_BLOCK_WORDS,), generator=generator).to(device)


def _view_as_bytes(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    if not tensor.is_contiguous():
        tensor = tensor.permute(_get_memory_order(tensor)).contiguous()
    return tensor.view(-1).view(torch.uint8)


def _copy_chunks_to_cpu(buffers: Iterable[Tensor]) -> Iterator[Tensor]:
    """Yield the bytes of `buffers` on the CPU. Small buffers are batched, because each device copy synchronises."""
    for device, group in groupby(buffers, lambda buffer: buffer.device):
        if device.type == "cpu":
            yield from group
        else:
            chunks = _concatenate_bytes(chunk for buffer in group for chunk in buffer.split(_CHUNK_BYTES))
            yield from (chunk.cpu() for chunk in chunks)


def _get_memory_order(tensor: Tensor) -> list[int]:
    """Return the axes of `tensor` by decreasing stride, so that a transposed matrix can be hashed without a copy."""
    strides = tensor.stride()
    return sorted(range(tensor.ndim), key=lambda axis: -strides[axis])
