"""Replays the decoding steps of Transformers' `generate`, whose loop stays its own."""
