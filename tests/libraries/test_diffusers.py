import functools

import diffusers
import numpy as np
import peft
import pytest
import torch

from tests.helpers import assert_same
from tests.libraries import pipelines
from tests.libraries.pipelines import generate, stable_diffusion

pytestmark = pytest.mark.slow

assert_close = functools.partial(assert_same, rtol=1e-3, atol=2e-3)


@pytest.mark.parametrize("how", ["eager", "compiled"])
@pytest.mark.parametrize("name", ["stable_diffusion", "flux", "qwen_image", "minimax_h3"])
def test_a_shrunk_pipeline_matches_the_cpu(name, how):
    expected = generate(*getattr(pipelines, name)(), "cpu")
    pipeline, arguments = getattr(pipelines, name)()
    pipeline.to("tpu")
    denoiser = getattr(pipeline, "unet", None) or pipeline.transformer
    compiles = []
    denoiser.register_forward_pre_hook(lambda *_: compiles.append(torch.tpu.stats().compiles))
    if how == "compiled":
        denoiser.forward = torch.compile(denoiser.forward)
    assert_close(generate(pipeline, arguments, "tpu"), expected)
    assert len(compiles) > 2
    assert len({*compiles[2:]}) == 1, "something compiled after the second step"


@pytest.mark.parametrize(
    "name",
    [
        "DDPM",
        "PNDM",
        "EulerDiscrete",
        "EulerAncestralDiscrete",
        "HeunDiscrete",
        "LMSDiscrete",
        "DPMSolverMultistep",
        "UniPCMultistep",
        "LCM",
    ],
)
def test_a_scheduler_matches_the_cpu(name):
    def run(device):
        pipeline, arguments = stable_diffusion()
        kind = getattr(diffusers, f"{name}Scheduler")
        pipeline.scheduler = kind.from_config(pipeline.scheduler.config)
        return generate(pipeline.to(device), arguments, device)

    assert_close(run("tpu"), run("cpu"))


def test_a_generator_on_the_device_decides_the_image():
    pipeline, arguments = stable_diffusion()
    first, again, other = (
        generate(pipeline.to("tpu"), arguments, "tpu", torch.Generator("tpu").manual_seed(seed))[0]
        for seed in (1, 1, 2)
    )
    assert torch.equal(first, again)
    assert not torch.allclose(first, other, atol=0.01)


def test_a_lora_is_loaded_and_fused(tmp_path):
    trained, arguments = stable_diffusion()
    plain = generate(trained, arguments, "cpu")
    trained.unet.add_adapter(peft.LoraConfig(target_modules=["to_v"], init_lora_weights=False))
    trained.save_lora_weights(tmp_path, peft.get_peft_model_state_dict(trained.unet))
    expected = generate(trained, arguments, "cpu")
    assert not torch.allclose(expected[0], plain[0], atol=0.01)

    pipeline = stable_diffusion()[0].to("tpu")
    pipeline.load_lora_weights(tmp_path)
    assert_close(generate(pipeline, arguments, "tpu"), expected)
    pipeline.fuse_lora()
    assert_close(generate(pipeline, arguments, "tpu"), expected)


@pytest.mark.parametrize("offload", ["enable_model_cpu_offload", "enable_sequential_cpu_offload"])
def test_offloaded_models_visit_the_device(offload):
    pipeline, arguments = stable_diffusion()
    getattr(pipeline, offload)(device="tpu")
    images = generate(pipeline, arguments, "tpu")
    assert_close(images, generate(*stable_diffusion(), "cpu"))
    assert (images[0].device.type, pipeline.unet.device.type != "tpu") == ("tpu", True)


@pytest.mark.parametrize("to_disk", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"offload_type": "block_level", "num_blocks_per_group": 1},
        {"offload_type": "leaf_level", "non_blocking": True},
        {"offload_type": "leaf_level", "use_stream": True},
        {"offload_type": "leaf_level", "use_stream": True, "record_stream": True},
    ],
    ids=["blocks", "non_blocking", "stream", "record_stream"],
)
def test_groups_of_layers_are_offloaded(options, to_disk, tmp_path):
    pipeline, arguments = stable_diffusion()
    folder = str(tmp_path) if to_disk else None
    pipeline.unet.enable_group_offload(torch.device("tpu"), offload_to_disk_path=folder, **options)
    pipeline.vae.to("tpu"), pipeline.text_encoder.to("tpu")
    images = generate(pipeline, arguments, "tpu")
    assert_close(images, generate(*stable_diffusion(), "cpu"))
    assert images[0].device.type == "tpu"
    assert all(weight.is_cpu for weight in pipeline.unet.parameters())
    assert any(tmp_path.glob("*.safetensors")) == to_disk


def test_ddpm_draws_the_cpus_image_from_the_same_seed(fused):
    pipeline = diffusers.DDPMPipeline.from_pretrained("google/ddpm-cifar10-32")
    options = {"num_inference_steps": 4, "output_type": "np"}
    expected, actual = (
        pipeline.to(device)(generator=torch.Generator().manual_seed(0), **options).images
        for device in ("cpu", "tpu")
    )
    np.testing.assert_allclose(actual, expected, atol=1 / 255)
