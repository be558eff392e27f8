"""From ops on strided tensors to pure JAX functions, and from those to programs."""
