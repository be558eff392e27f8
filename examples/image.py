"""Draw an image by diffusion: python examples/image.py [STEPS]"""

import sys

import torch
from diffusers import DDIMPipeline

import torchtpu  # noqa: F401

torch.tpu.set_eager_mode("fused")
pipeline = DDIMPipeline.from_pretrained("google/ddpm-cifar10-32").to("tpu")
steps = int(sys.argv[1]) if len(sys.argv) > 1 else 50
result = pipeline(num_inference_steps=steps, generator=torch.Generator("tpu").manual_seed(0))
result.images[0].save("image.png")
print(f"Drew image.png on {torch.tpu.get_device_name()}")
