"""The small workloads written directly in JAX: the limit for any backend over XLA."""

import jax
import jax.numpy as jnp
import torch

from benchmarks import workloads

_OPTIONS = {"xla_cpu_prefer_vector_width": 512}  # As torchtpu sets it.


def linear(weights, name, x):
    return jnp.tensordot(x, weights[f"{name}.weight"], (-1, 1)) + weights[f"{name}.bias"]


def norm(weights, name, x):
    standard = (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)
    return standard * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def mlp(weights, x):
    for layer in range(0, 10, 2):
        x = jax.nn.relu(linear(weights, layer, x))
    return linear(weights, 10, x)


def transformer(weights, x):
    for block in range(sum(name.endswith("qkv.bias") for name in weights)):
        qkv = linear(weights, f"{block}.qkv", norm(weights, f"{block}.attention_norm", x))
        heads = jnp.moveaxis(qkv.reshape(*x.shape[:2], 3, 4, -1), 2, 0)
        mixed = jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape)
        x = x + linear(weights, f"{block}.projection", mixed)
        hidden = linear(weights, f"{block}.up", norm(weights, f"{block}.mlp_norm", x))
        x = x + linear(weights, f"{block}.down", jax.nn.gelu(hidden, approximate=False))
    return x


def gpt_loss(weights, ids):
    blocks = {name[7:]: w for name, w in weights.items() if name.startswith("blocks.")}
    x = weights["tokens.weight"][ids[:, :-1]] + weights["positions.weight"]
    logits = norm(weights, "norm", transformer(blocks, x)) @ weights["tokens.weight"].T
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), ids[:, 1:, None], -1).mean()


def pointwise_chain(_, x):
    for _ in range(12):
        x = jnp.tanh(x * 1.1 + 0.1) + x
    return x


def adam_training(loss_of, weights, *batch):
    def update(state, *batch):
        weights, first, second, count = state
        loss, grads = jax.value_and_grad(loss_of)(weights, *batch)
        count += 1
        first = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, first, grads)
        second = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, second, grads)
        rate, scale = workloads.LEARNING_RATE / (1 - 0.9**count), jnp.sqrt(1 - 0.999**count)

        def descend(w, m, v):
            return w - rate * m / (jnp.sqrt(v) / scale + 1e-8)

        return (jax.tree.map(descend, weights, first, second), first, second, count), loss

    jitted = jax.jit(update, donate_argnums=0, compiler_options=_OPTIONS)
    state = (weights, *(jax.tree.map(jnp.zeros_like, weights) for _ in range(2)), jnp.zeros(()))

    def step():
        nonlocal state
        state, loss = jitted(state, *batch)
        return float(loss)

    return step


def build(name):
    torch.manual_seed(0)
    model, *batch = workloads.gpt_inputs() if name == "gpt" else workloads.synthetic_inputs(name)
    named = dict(model.named_parameters()) if isinstance(model, torch.nn.Module) else {}
    weights, batch = jax.tree.map(lambda t: jnp.array(t.detach().numpy().copy()), (named, batch))
    if name == "gpt":
        return adam_training(gpt_loss, weights, *batch)
    forward = {"mlp": mlp, "pointwise": pointwise_chain}.get(name, transformer)
    if name in workloads.TRAINED:
        return adam_training(lambda w, x, y: jnp.square(forward(w, x) - y).mean(), weights, *batch)
    jitted = jax.jit(lambda w, x: jnp.square(forward(w, x)).mean(), compiler_options=_OPTIONS)
    return lambda: float(jitted(weights, *batch))
