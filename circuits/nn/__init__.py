"""The decoder's layers as plain tensors and functions, with matmul kernels and floating-point precision control."""
