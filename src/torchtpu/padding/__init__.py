"""Runs ops on padded buffers, so that one program serves every size up to a bound."""
