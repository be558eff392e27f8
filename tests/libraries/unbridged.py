"""Run with the bridges off, given a folder. For each bridge, whether its fault is still there."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import lightning
import safetensors.torch
import torch
from accelerate import notebook_launcher
from accelerate.commands import launch
from accelerate.state import PartialState
from sentence_transformers.util import get_device_name
from torch._dynamo.utils import counters
from torchao import quantization
from transformers import AutoModelForCausalLM
from transformers.generation.continuous_batching import continuous_api
from transformers.generation.utils import StopCheck
from transformers.models.mamba.modeling_mamba import mamba_selective_scan
from transformers.models.mamba2.modeling_mamba2 import mamba2_chunk_scan
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule
from transformers.utils import import_utils

import torchtpu  # noqa: F401
from tests.libraries import checkpoints
from tests.libraries.tiny import language_model, sequences, trainer_for
from torchtpu.native import core


def raises(function, words):
    try:
        function()
    except Exception as error:
        return words in str(error)
    return False


def recurrences_take_many_ops():
    def ops_of(recurrence, *given):
        torch.tpu.reset_stats()
        recurrence(*given)
        return torch.tpu.stats().ops

    tokens = torch.ones(1, 640, 1, 1, device="tpu")
    scalars, row = tokens[..., 0], tokens[:, :20, 0].mT
    return (
        min(
            ops_of(torch_chunk_gated_delta_rule, tokens, tokens, tokens, -scalars, scalars),
            ops_of(mamba2_chunk_scan, tokens, scalars, -tokens[0, 0, 0], tokens, tokens, 64),
            ops_of(mamba_selective_scan, row, row, -tokens[0, 0], row, row),
        )
        > 20
    )


def quantization_faults(folder):
    for bridge, form, kind in [
        ("keep_fp8_packed", "fp8", "qwen3"),
        ("keep_mxfp4_packed", "mxfp4", "gpt_oss"),
        ("keep_compressed", "w4a16", "qwen3_moe"),
    ]:
        saved = checkpoints.write(folder / form, form, kind)
        size = AutoModelForCausalLM.from_pretrained(saved).get_memory_footprint()
        yield bridge, size > 1.5 * (saved / "model.safetensors").stat().st_size

    def quantizing(config):
        return lambda: quantization.quantize_(torch.nn.Linear(128, 128, device="tpu"), config)

    yield "multiply_by_int4", raises(quantizing(quantization.Int4WeightOnlyConfig()), "mslk")
    dynamic = quantization.Float8DynamicActivationFloat8WeightConfig()
    yield "allow_float8_activations", raises(quantizing(dynamic), "requires CUDA")


def faults(folder):
    safetensors.torch.save_file({"x": torch.ones(1)}, path := folder / "file")
    yield "load_onto_the_device", raises(lambda: safetensors.torch.load_file(path, "tpu"), "tpu")
    yield "choose_the_device", get_device_name() == "cpu"
    yield "add_accelerator", raises(lambda: lightning.Trainer(accelerator="tpu"), "xla")
    yield "add_fabric_accelerator", raises(lambda: lightning.Fabric(accelerator="tpu"), "xla")

    arguments = launch.launch_command_parser().parse_args(["--num_processes=2", "train.py"])
    yield "launch_several_ranks", not launch._validate_launch_command(arguments)[0].multi_gpu
    with mock.patch.dict(os.environ, LOCAL_RANK="0"):
        yield "distribute", PartialState._prepare_backend(mock.Mock(device=None))[0] is None

    with mock.patch.dict(os.environ, KAGGLE_URL="", PJRT_DEVICE="TPU"):
        yield "launch_from_notebooks", raises(lambda: notebook_launcher(print), "torch_xla")
    yield from quantization_faults(folder)
    yield "loop_on_the_device", recurrences_take_many_ops()

    core().begin_capture(False)
    yield "notice_captures", not import_utils.is_cuda_stream_capturing()
    core().end_capture([], [], [])
    import_utils.is_torch_flex_attn_available.cache_clear()  # It was imported before torchtpu.
    yield "offer_flex_attention", not import_utils.is_torch_flex_attn_available()
    model, prompt = language_model().to("tpu"), sequences(1).to("tpu")
    options = {"max_new_tokens": 1, "return_dict_in_generate": True}
    static = model.generate(prompt, cache_implementation="static", **options).past_key_values
    yield "round_static_caches", static.layers[0].keys.size(2) < 16
    with (
        torch.tpu.set_eager_mode("fused"),
        mock.patch.object(model, "forward", wraps=model.forward) as forward,
    ):
        model.generate(prompt, max_new_tokens=2)
    yield "replay_decoding", forward.call_args.kwargs["cache"].is_compileable is False
    flags, seen = prompt[0] + 1, []
    with mock.patch.object(torch.Tensor, "max", lambda x: seen.append(x.device.type) or 0):
        StopCheck(mock.Mock())(flags, flags, 1)
    yield "read_once_for_each_token", seen == ["tpu"]
    offloaded = lambda: model.generate(prompt, cache_implementation="offloaded", **options)  # noqa: E731
    # The real error differs between PyTorch's builds.
    with mock.patch("torch.cuda.default_stream", side_effect=RuntimeError("asks CUDA")):
        yield "update_caches", raises(offloaded, "asks CUDA")
    yield "run_our_steps", continuous_api.get_device_and_memory_breakdown()[0].type == "cpu"
    layered = language_model("llama").to("tpu")
    for layer in layered.model.layers:
        layer.compile(backend="eager")
    layered.generate(prompt, cache_implementation="static", disable_compile=True, **options)
    graphs = counters["stats"]["unique_graphs"]
    yield "look_up_before_compiled_layers", graphs == len(layered.model.layers) > 1
    trainer_for(model, folder)._save_rng_state(folder)
    yield (
        "save_the_generator",
        "tpu" not in torch.load(folder / "rng_state.pth", weights_only=False),
    )


if __name__ == "__main__":
    print(json.dumps(dict(faults(Path(sys.argv[1])))))
