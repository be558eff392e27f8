"""Makes a random program by trying statements on the CPU, and keeping those that run."""

import dataclasses
import math
import random
import warnings

import torch
import torch.nn.functional as F

from sweeps.fuzz import statements

_SHAPES = ("n, 4", "4, n", "n, n", "2, n, 4", "2, 4, n", "2, 3, n, 4", "n,")
_DTYPES = (*[torch.float32] * 6, torch.bfloat16, torch.float16, torch.float64)
_DTYPES += (torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool)
_LAYOUTS = ("contiguous", "contiguous", "reversed", "channels last", "gaps", "offset")
# The sizes in a pair share a bucket. At the last pair, XLA hands reductions to a library.
_SIZES = (*[(5, 7), (7, 6), (6, 5)] * 5, (1100, 1105))
_STATEMENTS, _ATTEMPTS, _MOST_ELEMENTS = 7, 200, 50_000
# (templates, how often they are chosen)
_KINDS = (
    (statements.VIEWS, 5),
    (statements.CONTINUOUS, 4),
    (statements.ABRUPT, 3),
    (statements.ROUNDING, 1),
    (statements.WRITES, 5),
    (statements.ABRUPT_WRITES, 1),
)


@dataclasses.dataclass(frozen=True)
class Input:
    shape: str
    dtype: torch.dtype
    layout: str
    has_specials: bool
    requires_grad: bool

    def make(self, n, generator, device):
        shape = eval(self.shape, {"n": n})
        values = torch.randint(-8, 9, shape, generator=generator)
        values = values / 4 if self.dtype.is_floating_point else values
        if self.has_specials and self.dtype.is_floating_point:
            places = torch.randint(values.numel(), (2,), generator=generator)
            values.view(-1)[places] = torch.tensor([math.nan, math.inf])
        return self._laid_out(values.to(self.dtype), device).requires_grad_(self.requires_grad)

    def _laid_out(self, values, device):
        if self.layout == "gaps":
            return torch.stack([values, values], -1).to(device)[..., 1]
        if self.layout == "offset":
            return torch.cat([values[:1], values]).to(device)[1:]
        order = list(range(values.dim()))
        if self.layout == "reversed":
            order.reverse()
        elif self.layout == "channels last":
            order = order[:1] + order[2:] + order[1:2]
        stored = values.permute(order).contiguous().to(device)
        return stored.permute([order.index(dim) for dim in range(len(order))])


@dataclasses.dataclass(frozen=True)
class RandomProgram:
    seed: int
    inputs: tuple[Input, ...]
    sizes: tuple[int, ...]
    is_padded: bool
    lines: tuple[str, ...] = ()
    results: tuple[str, ...] = ()

    @property
    def parameters(self):
        return [f"x{number}" for number in range(len(self.inputs))]

    @property
    def source(self):
        body = (*self.lines, f"return [{', '.join(self.results)}]")
        return "\n    ".join([f"def program({', '.join(self.parameters)}):", *body])

    def function(self):
        exec(self.source, scope := {"torch": torch, "F": F})
        return scope["program"]

    def arguments(self, n, device):
        generator = torch.Generator().manual_seed(self.seed + n)
        return [description.make(n, generator, device) for description in self.inputs]

    def __str__(self):
        padding = "padded" if self.is_padded else "exact"
        return "\n".join([self.source, *map(str, self.inputs), f"n in {self.sizes}, {padding}"])


def generate(seed):
    chance = random.Random(seed)
    has_gradients, shape = chance.random() < 0.4, chance.choice(_SHAPES)
    inputs = []
    for _ in range(2):
        dtype = chance.choice(_DTYPES)
        inputs.append(
            Input(
                shape if chance.random() < 0.7 else chance.choice(_SHAPES),
                dtype,
                chance.choice(_LAYOUTS),
                has_specials=chance.random() < 0.3,
                requires_grad=has_gradients and dtype.is_floating_point and chance.random() < 0.8,
            )
        )
    is_square = any(description.shape == "n, n" for description in inputs)
    sizes = chance.choice(_SIZES[:-1] if is_square else _SIZES)
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # What the CPU warns of is seldom well defined.
        return _extended(RandomProgram(seed, tuple(inputs), sizes, chance.random() < 0.6), chance)


def _extended(program, chance):
    names, rounded = program.parameters, set()
    for _ in range(_ATTEMPTS):
        if len(program.lines) == _STATEMENTS:
            break
        (kind,) = chance.choices(*zip(*_KINDS, strict=True))
        template = chance.choice(kind.strip().splitlines())
        a, b = (chance.choice(names + names[-2:]) for _ in range(2))
        read = {a, b} if "{b}" in template else {a}
        fields = {field: chance.choice(values) for field, values in statements.CHOICES.items()}
        line = template.format(a=a, b=b, **fields)
        is_write = kind in (statements.WRITES, statements.ABRUPT_WRITES)
        target = a if is_write else f"t{len(program.lines)}"
        known = names if is_write else [*names, target]
        lines = (*program.lines, line if is_write else f"{target} = {line}")
        longer = dataclasses.replace(program, lines=lines, results=tuple(known))
        if not (tensors := _tensors_if_valid(longer)):
            continue
        storages = {name: tensor.untyped_storage()._cdata for name, tensor in tensors.items()}
        reads_rounded = any(storages[name] == storages[other] for name in read for other in rounded)
        if reads_rounded and kind in (statements.ABRUPT, statements.ABRUPT_WRITES):
            continue
        if is_write and "{b}" in template and storages[a] == storages[b]:
            continue  # The CPU's result depends on the order in which it visits the elements.
        if is_write and "{b}" in template and _is_undefined_cast(tensors[b], tensors[a].dtype):
            continue
        if "view(torch.uint8)" in template and _has_nan(program, a):
            continue  # A NaN's bits are not defined, and the CPU's vary with the tensor's size.
        if kind is statements.ROUNDING or reads_rounded:
            if not tensors[target].is_floating_point():
                continue
            rounded.add(target)
        program, names = longer, known
    made = [name for name in names if name not in program.parameters]
    kept = [name for name in made[:-1] if chance.random() < 0.4] + made[-1:]
    return dataclasses.replace(program, results=tuple(kept))


def _is_undefined_cast(source, dtype):
    return not (dtype.is_floating_point or dtype == torch.bool or source.isfinite().all())


def _has_nan(program, name):
    function = dataclasses.replace(program, results=(name,)).function()
    return any(function(*program.arguments(n, "cpu"))[0].isnan().any() for n in program.sizes)


def _tensors_if_valid(program):
    try:
        for n in program.sizes:
            tensors = program.function()(*program.arguments(n, "cpu"))
            if any(tensor.numel() > _MOST_ELEMENTS for tensor in tensors):
                return None
            if sums := [tensor.sum() for tensor in tensors if tensor.requires_grad]:
                sum(sums).backward()
    except Exception:
        return None
    return dict(zip(program.results, tensors, strict=True))
