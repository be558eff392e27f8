"""Tensors, gradients and errors, as eager code meets them."""
