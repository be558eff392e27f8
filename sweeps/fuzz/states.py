"""Random steps over Python state. Captured, each must do just what it does plainly on the CPU."""

import contextlib
import dataclasses
import os
import random
import sys
import warnings
from unittest import mock

import torch

CALLS = 14

PRELUDE = """
import collections, contextvars, dataclasses, functools, io, itertools, operator, os, random
import threading, types, weakref
import numpy as np, torch
from torch import nn

class Plain:
    def __init__(self, v): self.v = v

@dataclasses.dataclass(slots=True)
class Slots:
    v: float

def with_class_default(v):
    return type("Default", (type("Base", (), {"v": v}),), {})()

class Property(Plain):
    got = property(lambda self: self.v)

class NativeProperty(Plain):
    got = property(operator.attrgetter("v"))

class Attributes(dict):
    __getattr__, __setattr__ = dict.get, dict.__setitem__

class Proxy:
    def __init__(self, v): self.values = {"v": v}
    def __getattr__(self, name): return self.__dict__["values"][name]

class Indexed(Plain):
    def __getitem__(self, key): return self.v

def with_attribute(owner, v):
    owner.v = v
    return owner

def closed_over(v):
    def get(): return v
    def put(new):
        nonlocal v
        v = new
    return get, put

def in_context(v):
    (variable := contextvars.ContextVar("v")).set(v)
    return variable

def weakly(v):
    return (kept := Plain(v)), weakref.ref(kept)

def cached(v):
    box = [v]
    return functools.cache(lambda: box)

def in_environment(v):
    os.environ[name := f"FUZZ_{len(os.environ)}"] = str(v)
    return name

def scale(weight, factor):
    weight.grad.mul_(factor)

class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, read):
        ctx.read = read
        return x * 1
    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.read(), None

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(3, 3), nn.Tanh()).double().to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
"""

# How each is made, the ways to read it and the ways to write it. `H` is the holder, `V` a number.
HOLDERS = {
    "dict": ("{'v': V}", "H['v']; H.get('v'); sum(H.values()); dict(H)['v']", "H['v'] = V"),
    "absent": ("{}", "H.get('v', 1.5); H['v'] if 'v' in H else 1.5", "H.update(v=V)"),
    "nested": (
        "{'a': [(Plain(V),)]}",
        "H['a'][-1][0].v",
        "H['a'][0][0].v = V; H['a'] = [(Plain(V),)]",
    ),
    "list": ("[V]", "H[-1]; max(H); len(H) + H[0]; [*H][-1]", "H[0] = V; H.append(V)"),
    "rows": ("[[V]]", "np.array(H).sum(); sum(map(sum, H))", "H[0][0] = V"),
    "ordered": (
        "collections.OrderedDict(a=V, b=2.0)",
        "next(iter(H.values()))",
        "H.move_to_end(next(iter(H))); H['a'] = V",
    ),
    "defaultdict": ("collections.defaultdict(float)", "H['v'] + 1", "H['v'] = V"),
    "chain": ("collections.ChainMap({}, {'v': V})", "H['v']", "H['v'] = V; H.maps[1]['v'] = V"),
    "deque": ("collections.deque([V], 2)", "H[-1]; sum(H)", "H.append(V)"),
    "set": ("{V}", "len(H) / 2; max(H); 1.0 + (2.0 in H)", "H.add(V); H.clear(), H.add(V)"),
    "bytes": ("bytearray([2])", "H[0]", "H[0] = int(2 * V)"),
    "object": ("Plain(V)", "H.v; getattr(H, 'v'); vars(H)['v']", "H.v = V; setattr(H, 'v', V)"),
    "getter": ("Plain(V)", "operator.attrgetter('v')(H); float('{0.v}'.format(H))", "H.v = V"),
    "namespace": ("types.SimpleNamespace(v=V)", "H.v; float(repr(H)[12:-1])", "H.v = V"),
    "slots": ("Slots(V)", "H.v; dataclasses.astuple(H)[0]", "H.v = V"),
    "default": ("with_class_default(V)", "H.v", "H.v = V; type(H).v = V; type(H).__base__.v = V"),
    "class": ("Plain(V)", "H.v + isinstance(H, Property)", "H.__class__ = Property"),
    "attributes": ("Attributes(v=V)", "H.v", "H.v = V; H['v'] = V"),
    "native property": ("NativeProperty(V)", "H.got", "H.v = V"),
    "property": ("Property(V)", "H.got", "H.v = V"),
    "proxy": ("Proxy(V)", "H.v", "H.values['v'] = V; H.v = V"),
    "indexed": ("Indexed(V)", "H[0]", "H.v = V; Indexed.__getitem__ = lambda *_: V"),
    "module": ("with_attribute(types.ModuleType('m'), V)", "H.v", "H.v = V"),
    "layer": ("with_attribute(nn.Module(), V)", "H.v; H.v + H.training", "H.v = V; H.train(V > 1)"),
    "function": ("lambda v=V: v", "H()", "H.__defaults__ = (V,)"),
    "closure": ("closed_over(V)", "H[0](); H[0].__closure__[0].cell_contents", "H[1](V)"),
    "partial": ("functools.partial(max, [V])", "H()", "H.args[0][0] = V"),
    "cached": ("cached(V)", "H()[0]", "H()[0] = V"),
    "weak": ("weakly(V)", "H[1]().v", "H[0].v = V"),
    "local": ("with_attribute(threading.local(), V)", "H.v; vars(H)['v']", "H.v = V"),
    "context": ("in_context(V)", "H.get()", "H.set(V)"),
    "environment": ("in_environment(V)", "float(os.getenv(H))", "os.environ[H] = str(V)"),
    "array": ("np.full(2, V)", "H[0]; H.mean(); np.sum(H[1:])", "H.fill(V); H[:] = V"),
    "cpu": ("torch.tensor([V])", "H.item(); (H * 2).to(device)", "H.fill_(V); H.numpy()[0] = V"),
    "tensor": (
        "Plain(torch.tensor([V]).to(device))",
        "H.v",
        "H.v.data.fill_(V); H.v = torch.tensor([V]).to(device); H.v = H.v * 0.5 + V",
    ),
    "counter": ("itertools.count()", "next(H) % 3 + 1.0", "next(H)"),
    "generator": ("(n % 4 for n in range(999))", "next(H) + 0.5", "next(H)"),
    "random": ("random.Random(0)", "H.random()", "H.seed(1)"),
    "file": ("io.StringIO('1')", "len(H.getvalue()) / 4", "H.write('1')"),
}
# How the step comes by the holder: what is set up, the step's name for it, and its parameter.
HOMES = {
    "global": ("", "holder{n}", ""),
    "closure": ("", "cell{n}", ""),
    "default": ("", "default{n}", "default{n}=holder{n}"),
    "argument": ("", "box.held{n}", ""),
    "model": ("model.held{n} = [holder{n}]", "model.held{n}[0]", ""),
    "class": ("Plain.held{n} = (holder{n},)", "Plain.held{n}[0]", ""),
}
# What the step does with the number `R`.
USES = {
    "scale": "h = h * R",
    "branch": "h = h * 2.5 if R > 1.2 else h * 0.5",
    "function": "h = Scaled.apply(h, lambda: R)",
    "gradient": "h.register_hook(lambda g: g * R)",
    "result": "extra.append(R)",
}
# Or a hook reads it, which is added and removed along the way.
HOOKS = {
    "forward": "model[0].register_forward_hook(lambda m, x, y: y * R)",
    "pre-forward": "model[1].register_forward_pre_hook(lambda m, x: x[0] * R)",
    "any module": "nn.modules.module.register_module_forward_hook(lambda m, x, y: y * R)",
    "backward": "model[1].register_full_backward_hook(lambda m, g, _: (g[0] * R,))",
    "weight": "model[0].weight.register_hook(lambda g: g * R)",
    "accumulated": "model[0].bias.register_post_accumulate_grad_hook(lambda p: scale(p, R))",
    "node": "node.register_prehook(lambda g: (g[0] * R,))",
    "optimizer": "optimizer.register_step_pre_hook(lambda *_: scale(model[0].bias, R))",
}


@dataclasses.dataclass(frozen=True)
class Step:
    seed: int
    source: str


def generate(seed):
    chance = random.Random(seed)
    setup, body, parameters, reads, events = [], [], [], [], []

    def number():
        return str(chance.choice([0.5, 1.5, 2.0, 3.0]))

    for n in range(chance.choice([1, 1, 2])):
        make, *ways = HOLDERS[kind := chance.choice([*HOLDERS])]
        read, write = (chance.choice(each.split("; ")) for each in ways)
        prepare, name, parameter = (part.format(n=n) for part in HOMES[chance.choice([*HOMES])])
        setup += [f"holder{n} = {make.replace('V', number())}", f"box.held{n} = holder{n}", prepare]
        parameters += [parameter] if parameter else []
        reads.append(read.replace("H", f"holder{n}"))
        if kind in ("local", "context"):  # As on CUDA, a backward pass has a thread of its own.
            body.append(USES["scale"].replace("R", f"({read.replace('H', name)})"))
        elif chance.random() < 0.6:
            body.append(USES[chance.choice([*USES])].replace("R", f"({read.replace('H', name)})"))
        else:
            hook = HOOKS[chance.choice([*HOOKS])].replace("R", f"({reads[-1]})")
            added = chance.choice([0, 0, 6, 8])
            events += [(added, f"hooks.append({hook})")]
            events += [(added + 5, "hooks.pop().remove()")] if chance.random() < 0.3 else []
        writer = chance.choice(["nobody", "caller", "caller", "caller", "step", "step, later"])
        if writer == "caller":
            for call in chance.sample(range(4, CALLS), chance.choice([1, 1, 2])):
                events.append((call, write.replace("H", f"holder{n}").replace("V", number())))
        elif writer != "nobody":
            statement = write.replace("H", name).replace("V", number())
            body.append(statement if writer == "step" else f"if box.is_late: {statement}")
            events += [(chance.randrange(5, CALLS), "box.is_late = True")]
    if chance.random() < 0.5:
        body.reverse()
    lines = [
        "box, hooks = Plain(None), []",
        "box.is_late = False",
        "node = torch.autograd.graph.get_gradient_edge(model[0].weight).node",
        *setup,
        "def make_step(cell0=holder0, cell1=globals().get('holder1')):",
        f"    def step({', '.join(['x', 'box', *parameters])}):",
        "        optimizer.zero_grad()",
        "        h, extra = model(x), []",
        *(f"        {line}" for line in body),
        "        (loss := h.square().mean()).backward()",
        "        optimizer.step()",
        "        return loss.detach(), extra",
        "    return step",
        "def before(call):",
        *(f"    if call == {call}: {statement}" for call, statement in sorted(events)),
        "    return call",
        f"def state(): return [{', '.join(reads)}]",
    ]
    return Step(seed, "\n".join(lines))


def _run(step, device, wrap):
    """All that can be seen of it, and which calls ran its Python."""
    names = {"device": device, "__name__": __name__}
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ))
        exec(compile(PRELUDE + step.source, "<step>", "exec", dont_inherit=True), names)
        stack.callback(lambda: [hook.remove() for hook in names["hooks"]])
        function, results, replayed = wrap(names["make_step"]()), [], []
        for call in range(CALLS):
            names["before"](call)
            x = torch.randn(2, 3, generator=torch.Generator().manual_seed(call))
            x = x.double().to(device)  # Some steps blow float32's rounding up.
            torch.tpu.reset_stats()
            result = function(x, names["box"])
            replayed.append(torch.tpu.stats().ops == 1)
            results.append(torch.utils._pytree.tree_map_only(torch.Tensor, _copied, result))
        return (results, names["model"].state_dict(), names["state"]()), replayed


def _copied(tensor):
    return tensor.to("cpu", copy=True)


def check(step):
    """Gives how many calls were replayed."""
    expected, _ = _run(step, "cpu", lambda function: function)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The captured step|Full backward hook")
        actual, replayed = _run(step, "tpu", torch.tpu.capture)
    describe = lambda text: f"{text}\nSeed {step.seed}:\n{step.source}"  # noqa: E731
    limits = {"rtol": 1e-6, "atol": 1e-6, "check_device": False, "equal_nan": True}
    torch.testing.assert_close(actual, expected, msg=describe, **limits)
    return sum(replayed)


def main(count):
    counts = [check(generate(seed)) for seed in range(count)]
    print(f"{count} steps of {CALLS} calls each agree with the CPU.")
    print(f"Steps that were replayed at some point: {sum(map(bool, counts)) / count:.1%}")
    print(f"Calls that were replayed: {sum(counts) / count / CALLS:.1%}")


if __name__ == "__main__":
    import torchtpu  # noqa: F401

    main(int(sys.argv[1]))
