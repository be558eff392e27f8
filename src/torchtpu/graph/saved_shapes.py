"""Keeps the meta kernels' answers on disk. They are slow, and the first one imports Dynamo."""

import itertools
import pickle
from collections.abc import Callable
from typing import Any

import torch

from torchtpu.cache import disk
from torchtpu.graph.views import Geometry
from torchtpu.ops.kit.trees import leaves, map_leaves

# Sizes that vary would add files without end. The first calls are those that a start waits for.
_MOST_CALLS = 4096
_calls = itertools.count()


def results_for(key: int, infer: Callable[[], Any]) -> Any:
    """Only the sizes, strides and dtypes of the results are kept."""
    if next(_calls) >= _MOST_CALLS:
        return infer()
    if saved := disk.load_plan(key):
        return map_leaves(lambda leaf: leaf and leaf["tensor"].meta(), pickle.loads(saved))
    results = infer()
    if all(leaf is None or _is_plain(leaf) for leaf in leaves(results)):
        described = map_leaves(lambda x: None if x is None else {"tensor": Geometry.of(x)}, results)
        disk.store_plan(key, pickle.dumps(described))
    return results


def _is_plain(leaf: Any) -> bool:
    is_strided = type(leaf) is torch.Tensor and leaf.is_meta and leaf.layout == torch.strided
    return is_strided and not (leaf.storage_offset() or leaf.is_conj() or leaf.is_neg())
