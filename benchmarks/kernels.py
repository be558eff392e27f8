"""python -m benchmarks.kernels: sparse attention, a one-row product, and int8 weights."""

import statistics
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn
from torchao.quantization import Int8WeightOnlyConfig, quantize_
from transformers import AutoModelForCausalLM

import torchtpu  # noqa: F401
from benchmarks import figures, measure

TOKENS, HEADS, WIDTH, WINDOW, DOCUMENTS = 4096, 8, 64, 256, 16
_EACH, _ROUNDS = TOKENS // DOCUMENTS, 5
# A mask function, and the same for `varlen_attn`: each sequence's length, and the window.
MASKS = {
    "Full": (lambda b, h, q, k: q >= 0, TOKENS, (-1, -1)),
    "Window of 256": (lambda b, h, q, k: (q >= k) & (q - k < WINDOW), TOKENS, (WINDOW - 1, 0)),
    "16 documents": (lambda b, h, q, k: q // _EACH == k // _EACH, _EACH, (-1, -1)),
}
FORMS = "`flex_attention`", "`varlen_attn`", "Inductor's `flex_attention` on the CPU"


def attention_steps(mask, length, window):
    torch.compiler.reset()
    flex, arrays = torch.compile(flex_attention), torch.randn(3, 1, HEADS, TOKENS, WIDTH)
    ours, tokens = arrays.to("tpu").unbind(), arrays[:, 0].transpose(1, 2).contiguous().to("tpu")
    listed, theirs = (create_block_mask(mask, 1, 1, TOKENS, TOKENS, on) for on in ("tpu", "cpu"))
    ends = torch.arange(0, TOKENS + 1, length, dtype=torch.int32).to("tpu")
    packed = *tokens, ends, ends, length, length
    return [
        lambda: flex(*ours, block_mask=listed),
        lambda: varlen_attn(*packed, window_size=window).transpose(0, 1)[None],
        lambda: flex(*arrays, block_mask=theirs),
    ]


def linear_steps():
    x, weight = torch.randn(1, 576), torch.randn(49152, 576) / 24
    operands = [
        [z.to("tpu", dtype) for z in (x, weight)] for dtype in (torch.float32, torch.bfloat16)
    ]
    return [lambda pair=pair: F.linear(*pair) for pair in operands]


def milliseconds(steps, tolerance):
    """For each step, the median of each repeat. The steps take turns."""
    expected = steps[0]().cpu()
    for step in steps:
        measure.settle("fused", step)
        torch.testing.assert_close(step().cpu().float(), expected, rtol=tolerance, atol=tolerance)
    steps = [lambda step=step: (step(), torch.tpu.synchronize()) for step in steps]

    def repeat():
        rounds = [[1e3 * measure.timed(step)[0] for step in steps] for _ in range(_ROUNDS)]
        return map(statistics.median, zip(*rounds, strict=True))

    return [*zip(*(repeat() for _ in range(figures.REPEATS)), strict=True)]


def megabytes_of_linear_layers():
    """In bfloat16 and int8. The output layer is left out, since it is the embedding too."""

    def allocated():
        torch.tpu.synchronize()
        return torch.tpu.memory_allocated() / 1e6

    model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M", dtype=torch.bfloat16)
    start = allocated()
    model.model.layers.to("tpu")
    wide = allocated() - start
    quantize_(model.model.layers, Int8WeightOnlyConfig())
    return wide, allocated() - start


def ratio(numerators, denominators):
    return statistics.median(a / b for a, b in zip(numerators, denominators, strict=True))


@torch.no_grad()
def main():
    torch.tpu.set_eager_mode("fused")
    torch.tpu.set_dynamic_shapes(False)
    wide, narrow = megabytes_of_linear_layers()
    times = {name: milliseconds(attention_steps(*mask), 1e-3) for name, mask in MASKS.items()}
    float32, bfloat16 = milliseconds(linear_steps(), 5e-2)
    rows = [[name, *map(figures.with_spread, row)] for name, row in times.items()]
    others = [
        [
            "One row by 49,152\N{MULTIPLICATION SIGN}576, float32",
            f"{figures.with_spread(float32)} ms",
        ],
        ["The same in bfloat16", f"{figures.with_spread(bfloat16)} ms"],
        ["SmolLM2-135M's layers, bfloat16", f"{wide:.0f} MB"],
        ["The same with torchao's int8 weights", f"{narrow:.0f} MB"],
    ]
    heading = f"Measured at commit {figures.commit()} on {figures.describe_machine()}.\n\n"
    figures.fill(
        Path(__file__).parent.parent / "docs" / "attention.md",
        heading + figures.table(["Milliseconds", *FORMS], rows),
    )
    figures.fill(
        Path(__file__).parent.parent / "docs" / "low-precision.md",
        heading + figures.table(["Case", "Cost"], others),
    )
    for name, row in times.items():
        for form, own, full in zip(FORMS[:2], row, times["Full"], strict=False):
            print(figures.verdict(f"{name}, {form} over Inductor", ratio(own, row[2]), highest=1))
            if name != "Full":
                print(figures.verdict(f"Full over {name}, {form}", ratio(full, own), lowest=4))
    print(figures.verdict("One row, bfloat16 over float32", ratio(bfloat16, float32), highest=1.5))
    print(figures.verdict("int8 weights over bfloat16", narrow / wide, highest=0.55))


main()
