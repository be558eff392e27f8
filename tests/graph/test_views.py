"""The view algebra against PyTorch's own strided indexing."""

import math

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from torchtpu.graph import views
from torchtpu.graph.views import Geometry
from torchtpu.native.protocol import BufferType
from torchtpu.runtime.client import pinned_settings


@st.composite
def placed_views(draw):
    shape = tuple(draw(st.lists(st.sampled_from([2, 3, 4, 6]), min_size=1, max_size=3)))
    length = math.prod(shape)
    sizes, strides, room = [], [], length - 1
    for _ in range(draw(st.integers(0, 3))):
        places = [math.prod(shape[axis:]) for axis in range(1, len(shape) + 1)]
        strides.append(draw(st.sampled_from([0, 2, 3, 5, *places, *places])))
        sizes.append(draw(st.integers(1, 1 + room // strides[-1] if strides[-1] else 3)))
        room -= (sizes[-1] - 1) * strides[-1]
    return shape, Geometry(torch.int32, tuple(sizes), tuple(strides)), draw(st.integers(0, room))


@settings(max_examples=120, derandomize=True, deadline=None)
@given(placed_views())
@pinned_settings()
def test_reads_and_writes_touch_the_views_elements(placed):
    shape, view, offset = placed
    flat = torch.arange(math.prod(shape), dtype=torch.int32)
    buffer = jnp.array(flat.view(shape).numpy().copy())
    expected = flat.as_strided(view.sizes, view.strides, offset)
    access, starts, _ = views.locate(BufferType(torch.int32, shape), view, offset)
    assert len(starts) == access.start_count

    read = views.read(access, buffer, starts)
    np.testing.assert_array_equal(read, expected.numpy(), strict=True)
    written = views.write(access, buffer, starts, -1 - read)
    flat[expected.flatten().long()] = -1 - expected.flatten()
    np.testing.assert_array_equal(written, flat.view(shape).numpy(), strict=True)


@pytest.mark.parametrize(
    "take",
    [
        lambda x: x.permute(2, 0, 1),
        lambda x: x[1, 2:5, ::3],
        lambda x: x.view(-1)[5:47].view(6, 7).t(),
        lambda x: x.view(4, 6, 3, 2, 2).permute(2, 0, 3, 1, 4)[1],
        lambda x: x[:, :1].expand(4, 5, 12),
        lambda x: x.view(24, 12)[3:9],
    ],
)
def test_everyday_views_need_no_gather(take):
    view = take(torch.empty(4, 6, 12))
    buffer = BufferType(torch.float32, (4, 6, 12))
    assert views.locate(buffer, Geometry.of(view), view.storage_offset()).access.box is not None


def test_a_start_beyond_32_bits_is_exact():
    x = torch.empty(2**31 + 16, dtype=torch.int8, device="tpu")
    x[-3:] = 7
    assert (x[-5:] + 1).tolist() == [1, 1, 8, 8, 8]
