"""Sets Dynamo up for `tpu` when it is first imported, since importing it takes seconds."""

import importlib
import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_DYNAMO = "torch._dynamo"


def install() -> None:
    if _DYNAMO in sys.modules:
        _configure()
    else:
        sys.meta_path.insert(0, _DynamoWatcher())


def _configure() -> None:
    importlib.import_module("torchtpu.compile.dynamo_setup")


class _DynamoWatcher(importlib.abc.MetaPathFinder):
    _is_searching = False

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if name != _DYNAMO or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        assert spec and spec.loader
        execute = spec.loader.exec_module

        def execute_and_configure(module: ModuleType) -> None:
            execute(module)
            _configure()

        spec.loader.exec_module = execute_and_configure  # type: ignore[method-assign]
        return spec
