"""Released names keep working. `public_api.txt` lists them, and the changelog any that go."""

import argparse
import enum
import inspect
import re
from pathlib import Path

import torch

import torchtpu
from torchtpu.cli import commands

SOURCE = Path(torchtpu.__file__).parents[1]
LISTED = Path(__file__).parents[1] / "public_api.txt"


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def described(name, value):
    if isinstance(value, enum.EnumType):
        yield from (f"{name}.{member}" for member in value.__members__)
    elif callable(value) and value is not torch.OutOfMemoryError:
        yield name + signature(value)
    else:
        yield name
    if inspect.isclass(value) and not isinstance(value, enum.EnumType):
        for member, method in vars(value).items():
            if inspect.isfunction(method) and not member.startswith("_"):
                yield f"{name}.{member}{signature(method)}"


def command_lines(parser):
    words = [parser.prog]
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for child in action.choices.values():
                yield from command_lines(child)
        elif action.dest != "help":
            words.append("/".join(action.option_strings) or action.dest.upper())
    yield " ".join(words)


def variables():
    texts = (path.read_text() for path in SOURCE.glob("*torch*tpu*/**/*.py"))
    return {name for text in texts for name in re.findall(r'"(TORCH_TPU_\w+)"', text)}


def public_api():
    lines = [*command_lines(commands._parser()), *variables()]
    lines += described("torch.tpu.eager_mode", torch.tpu.eager_mode)
    lines += described("torch.tpu.allow_excess_precision", torch.tpu.allow_excess_precision)
    lines += (f"torch.tpu.stats().{entry}" for entry in torch.tpu.stats())
    modules = {"torchtpu": torchtpu, "torchtpu.pallas": torchtpu.pallas, "torch.tpu": torch.tpu}
    for name in ("amp", "compiler", "distributed", "nvtx", "ops", "profiler"):
        modules[f"torch.tpu.{name}"] = getattr(torch.tpu, name)
    for prefix, module in modules.items():
        for name in module.__all__:
            lines += described(f"{prefix}.{name}", getattr(module, name))
    return sorted(lines)


def test_no_public_name_is_removed_changed_or_added_unlisted():
    assert public_api() == LISTED.read_text().splitlines()


def test_the_reference_has_every_public_name():
    reference = (Path(__file__).parents[2] / "docs" / "reference.md").read_text()
    names = {*torchtpu.__all__, *torchtpu.pallas.__all__, *torch.tpu.__all__, *variables()}
    assert names <= set(re.findall(r"`(\w+)[`(.]", reference))
