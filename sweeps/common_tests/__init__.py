"""Transformers' own `ModelTesterMixin`, on a decoder, a mixture of experts and an encoder."""
