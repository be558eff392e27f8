import pytest
import torch

from torchtpu.ops.attention import blocks


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch._dynamo.reset()


@pytest.fixture
def small_blocks(monkeypatch):
    """Programs are cached by their shapes, so a test that uses this has lengths of its own."""
    monkeypatch.setattr(blocks, "_MOST_AT_ONCE", 0)
    monkeypatch.setattr(blocks, "SMALL", 8)
    monkeypatch.setattr(blocks, "LARGE", 16)
