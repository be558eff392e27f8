"""What Transformers' continuous batching runs on `tpu`. It keeps its scheduler and server."""
