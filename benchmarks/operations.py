"""python -m benchmarks.operations: a captured Llama beside the same step in JAX."""

import collections
import re
from unittest import mock

import jax
import jax.numpy as jnp
import torch
import transformers

import torchtpu  # noqa: F401
from benchmarks import figures
from benchmarks.processes import ROOT
from sweeps.tpu import launches_of
from torchtpu.graph import chains
from torchtpu.runtime import client, compiler, lowered
from torchtpu.runtime.chips import CHIPS

LAYERS, WIDTH, HIDDEN, HEADS, KEY_HEADS, HEAD, CACHE, WORDS = 32, 128, 256, 4, 2, 32, 128, 512
BATCH, RATE = (2, 64), 0.01


def _normed(x, gain):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * gain


def _layer(x, positions, turns, weights, cache):
    query, key, value, out, gate, up, down, first, second = weights
    normed = _normed(x, first)

    def heads(weight, is_turned=True):
        y = (normed @ weight.T).reshape(*x.shape[:2], -1, HEAD).swapaxes(1, 2)
        swapped = (
            jnp.concatenate([-y[..., HEAD // 2 :], y[..., : HEAD // 2]], -1) if is_turned else 0
        )
        return y * turns[0] + swapped * turns[1] if is_turned else y

    keys, values = heads(key), heads(value, False)
    if cache:
        pairs = zip(cache, (keys, values), strict=True)
        keys, values = (
            jax.lax.dynamic_update_slice_in_dim(*p, positions[0], 2, allow_negative_indices=False)
            for p in pairs
        )
    grouped = heads(query).reshape(len(x), KEY_HEADS, -1, x.shape[1], HEAD)
    scores = jnp.einsum("bhgqd,bhkd->bhgqk", grouped, keys) * HEAD**-0.5
    is_seen = jnp.arange(keys.shape[2]) <= positions[:, None]
    mixed = jnp.einsum(
        "bhgqk,bhkd->bqhgd", jax.nn.softmax(jnp.where(is_seen, scores, -jnp.inf)), values
    )
    x += mixed.reshape(x.shape) @ out.T
    normed = _normed(x, second)
    return x + (jax.nn.silu(normed @ gate.T) * (normed @ up.T)) @ down.T, (keys, values)


def _logits(weights, ids, positions, caches):
    (table, head, gain), *layers = weights
    angles = positions[:, None] * 10000.0 ** (-jnp.arange(0, HEAD, 2, jnp.float32) / HEAD)
    x, turns, updated = table[ids], [jnp.tile(f(angles), 2) for f in (jnp.cos, jnp.sin)], []
    for own, cache in zip(layers, caches, strict=True):
        x, cache = _layer(x, positions, turns, own, cache)
        updated.append(cache)
    return _normed(x, gain) @ head.T, updated


def _decoding_by_hand(caches, weights, ids, position):
    logits, caches = _logits(weights, ids, position, caches)
    return caches, logits.argmax(-1)


def _training_by_hand(weights, ids):
    def loss(weights):
        logits = _logits(weights, ids, jnp.arange(BATCH[1], dtype=jnp.int32), [None] * LAYERS)[0]
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), ids[..., None], -1).mean()

    value, grads = jax.value_and_grad(loss)(weights)
    return jax.tree.map(lambda x, grad: x - RATE * grad, weights, grads), value


def _by_hand(job):
    def floats(*shape):
        return jax.ShapeDtypeStruct(shape, jnp.float32)

    def integers(*shape):
        return jax.ShapeDtypeStruct(shape, jnp.int32)

    rows = WIDTH, KEY_HEADS * HEAD, KEY_HEADS * HEAD, WIDTH, HIDDEN, HIDDEN
    layer = [*(floats(n, WIDTH) for n in rows), floats(WIDTH, HIDDEN), floats(WIDTH), floats(WIDTH)]
    weights = [[floats(WORDS, WIDTH), floats(WORDS, WIDTH), floats(WIDTH)], *[layer] * LAYERS]
    if job == "training":
        return _training_by_hand, [weights, integers(*BATCH)], [0]
    caches = [(floats(1, KEY_HEADS, CACHE, HEAD),) * 2] * LAYERS
    return _decoding_by_hand, [caches, weights, integers(1, 1), integers(1)], [0]


def _ours(job):
    """As one program, where it would run as a chain."""
    sizes = {"hidden_size": WIDTH, "intermediate_size": HIDDEN, "num_hidden_layers": LAYERS}
    heads = {"num_attention_heads": HEADS, "num_key_value_heads": KEY_HEADS}
    config = transformers.LlamaConfig(vocab_size=WORDS, **sizes, **heads)
    model = transformers.LlamaForCausalLM(config).to("tpu").train(job == "training")
    cache, optimizer = (
        transformers.StaticCache(config, CACHE),
        torch.optim.SGD(model.parameters(), RATE),
    )

    def training(ids):
        logits = model(ids, use_cache=False).logits
        (loss := torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids.flatten())).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    @torch.no_grad()
    def decoding(ids):
        return model(ids, cache=cache).logits.argmax(-1)

    step, shape = (training, BATCH) if job == "training" else (decoding, (1, 1))
    step, ids = torch.tpu.capture(step), torch.ones(shape, dtype=torch.long).to("tpu")
    step(ids)
    with mock.patch.object(chains, "split", return_value=None):
        launched = launches_of(lambda: step(ids), computes=False)
    return next(each.function for each in launched if "captured" in each.program.name)


def operations_in(text):
    """Constants are left out, and a function counts once for each call."""
    bodies = dict(re.findall(r"func\.func \w+ @(\w+)(.*?)(?=func\.func|\Z)", text, re.DOTALL))

    def count(name):
        own = collections.Counter(re.findall(r'= "?(?:stablehlo|chlo)\.(\w+)', bodies[name]))
        del own["constant"]
        return sum(map(count, re.findall(r"call @(\w+)", bodies[name])), own)

    return count("main")


def _measured(function):
    """Operations as lowered for a v6e, and bytes as compiled for this device."""
    operations = operations_in(lowered.lower(CHIPS["v6e"], *function)[0].as_text())
    program, options, _ = compiler.lower(*function, client.device())
    print(*(f"{name} {n}" for name, n in operations.most_common(8)), sep=", ", flush=True)
    return operations.total(), program.compile(options).cost_analysis()["bytes accessed"]


def main():
    rows, verdicts = [], []
    for job in ("decoding", "training"):
        ours, by_hand = _measured(_ours(job)), _measured(_by_hand(job))
        ratios = [a / b for a, b in zip(ours, by_hand, strict=True)]
        counts, sizes = (
            f"{ours[0]:,}, {by_hand[0]:,}",
            f"{ours[1] / 1e6:.0f}, {by_hand[1] / 1e6:.0f}",
        )
        rows.append([job.capitalize(), f"{ratios[0]:.2f} ({counts})", f"{ratios[1]:.2f} ({sizes})"])
        verdicts.append(figures.verdict(f"{job}, operations", ratios[0], highest=1.5))
        verdicts.append(figures.verdict(f"{job}, bytes", ratios[1], highest=1.1))
    heading = f"Measured at commit {figures.commit()}, with jax {jax.__version__}.\n\n"
    table = figures.table(["", "Operations", "Megabytes touched"], rows)
    figures.fill(ROOT / "docs" / "performance.md", heading + table, "operations")
    print(*verdicts, sep="\n")


if __name__ == "__main__":
    main()
