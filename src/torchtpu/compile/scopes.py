"""The modules and named scopes around each node of a graph, for profiles."""

import functools
import re

from torch import fx

from torchtpu.runtime import origins

# In a saved graph, a node's scopes are under this.
KEY = "tpu_scopes"
# Dynamo names a module by the expression that reaches it, such as L['self']._modules['attention'].
_NAMES = re.compile(r"\['([^']*)'\]|\.(\w+)|\[(\d+)\]")


def of(node: fx.Node) -> tuple[str, ...]:
    """They are within the compiled module, so equal modules have equal ones."""
    if KEY in node.meta:
        return node.meta[KEY]
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    modules = filter(None, (_dotted(path) for path, _ in stack.values()))
    notes = node.meta.get("custom", {}).items()
    named = [name for key, name in notes if str(key).startswith(origins.ANNOTATION)]
    return *named, *modules


@functools.lru_cache(4096)
def _dotted(expression: str) -> str:
    names = ["".join(found) for found in _NAMES.findall(expression)]
    return ".".join(name for name in names[1:] if name != "_modules")
