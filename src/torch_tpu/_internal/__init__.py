"""The paths that Hugging Face's TPU kernels import."""
