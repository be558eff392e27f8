import os
from unittest import mock

import pytest
import torch
from accelerate.state import AcceleratorState


@pytest.fixture(autouse=True)
def _forget_global_state():
    with mock.patch.dict(os.environ):  # A Trainer passes its settings on through variables.
        yield
    AcceleratorState._reset_state(reset_partial_state=True)
    torch.compiler.reset()
