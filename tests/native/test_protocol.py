"""The core's stub and its enums agree with the C++."""

import ast
import dataclasses
import enum
import re
from pathlib import Path

import pytest

from torchtpu.native import core, protocol

NATIVE = Path(protocol.__file__).parent


def test_the_stub_has_each_function_of_the_core_with_its_number_of_arguments():
    (stub,) = (n for n in ast.parse((NATIVE / "core.pyi").read_text()).body if hasattr(n, "name"))
    declared = {f.name: len(f.args.posonlyargs + f.args.args) - 1 for f in stub.body}
    functions = {name: f for name, f in vars(core()).items() if not name.startswith("_")}
    assert declared == {name: len(re.findall(r"arg\d", f.__doc__)) for name, f in functions.items()}


def test_both_sides_have_the_same_enums_and_hooks():
    header, source = ((NATIVE / "csrc" / f"protocol.{end}").read_text() for end in ("h", "cpp"))
    for kind in (kind for kind in vars(protocol).values() if isinstance(kind, enum.EnumType)):
        assert ", ".join(f'"{name}"' for name in (kind.__name__, *kind.__members__)) + "}" in header
    fields = (*dataclasses.fields(protocol.EarlyHooks), *dataclasses.fields(protocol.Hooks))
    assert re.findall(r"current_hooks\.(\w+) =", source) == [field.name for field in fields]


def test_the_backend_calls_the_methods_of_a_group():
    source = (NATIVE / "csrc" / "launch" / "backend.cpp").read_text()
    methods = {name for name in vars(protocol.Group) if not name.startswith("_")}
    assert set(re.findall(r'call(?:<true>)?\("(\w+)"', source)) == methods


def test_a_member_of_another_enum_is_refused():
    with pytest.raises(TypeError, match="Expected a Mode"):
        core().set_mode(protocol.Padding.KEEP, False)
