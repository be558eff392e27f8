"""Diffusers' pipelines, shrunk and with seeded random weights. Each comes with its arguments."""

import diffusers
import torch
import transformers
from diffusers.modular_pipelines import SequentialPipelineBlocks
from diffusers.modular_pipelines.minimax_h3 import modular_blocks_minimax_h3 as minimax

WIDTH = 16
_IMAGE = {"height": 32, "width": 32, "num_inference_steps": 4, "output_type": "pt"}


def _autoencoder(**options):
    blocks = {
        "down_block_types": ["DownEncoderBlock2D"] * 2,
        "up_block_types": ["UpDecoderBlock2D"] * 2,
    }
    return diffusers.AutoencoderKL(block_out_channels=[8, 8], norm_num_groups=4, **blocks | options)


def stable_diffusion():
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilbert-base-uncased")
    tokenizer.model_max_length = 8
    text = transformers.CLIPTextConfig(
        hidden_size=WIDTH, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=[8, 8],
        down_block_types=["DownBlock2D", "CrossAttnDownBlock2D"],
        up_block_types=["CrossAttnUpBlock2D", "UpBlock2D"],
        layers_per_block=1,
        norm_num_groups=4,
        attention_head_dim=2,
        cross_attention_dim=WIDTH,
    )
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    parts = _autoencoder(), transformers.CLIPTextModel(text), tokenizer, unet, scheduler
    pipeline = diffusers.StableDiffusionPipeline(*parts, None, None, requires_safety_checker=False)
    return pipeline, _IMAGE | {"prompt": "a red fox"}


def flux():
    torch.manual_seed(0)
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=WIDTH,
        pooled_projection_dim=WIDTH,
        axes_dims_rope=(4, 6, 6),
    )
    scheduler, vae = diffusers.FlowMatchEulerDiscreteScheduler(), _autoencoder(shift_factor=0.1)
    prompt = {"prompt_embeds": torch.randn(1, 6, WIDTH), "pooled_prompt_embeds": torch.randn(1, 16)}
    return diffusers.FluxPipeline(scheduler, vae, *[None] * 4, transformer), _IMAGE | prompt


def qwen_image():
    torch.manual_seed(0)
    transformer = diffusers.QwenImage21Transformer2DModel(
        in_channels=4,
        out_channels=4,
        num_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        context_in_dim=WIDTH,
        axes_dims_rope=(4, 6, 6),
    )
    vae = diffusers.AutoencoderKLQwenImage21(
        4, 4, 4, [1] * 5, num_res_blocks=1, latents_mean=[0.0] * 4, latents_std=[1.0] * 4
    )
    # The pipeline asks its processor for a template and a tokenizer, even given embeddings.
    processor = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    processor.apply_chat_template, processor.tokenizer = lambda *_, **__: [[0]], processor
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipeline = diffusers.QwenImage21Pipeline(scheduler, vae, None, processor, transformer)
    prompt = {"prompt_embeds": torch.randn(1, 6, WIDTH), "prompt_embeds_mask": torch.ones(1, 6) > 0}
    return pipeline, _IMAGE | prompt


def minimax_h3():
    torch.manual_seed(0)
    steps = {"denoise": minimax.MiniMaxH3CoreDenoiseStep(), "decode": minimax.MiniMaxH3DecodeStep()}
    blocks = SequentialPipelineBlocks.from_blocks_dict(steps)
    pipeline = diffusers.MiniMaxH3ModularPipeline(blocks)
    statistics = {"latent_channels": 4, "latents_mean": [0.0] * 4, "latents_std": [1.0] * 4}
    pipeline.update_components(
        scheduler=diffusers.MiniMaxH3Scheduler(),
        audio_scheduler=diffusers.MiniMaxH3Scheduler(),
        transformer=diffusers.MiniMaxH3Transformer3DModel(
            num_attention_heads=2,
            attention_head_dim=16,
            hidden_size=32,
            num_layers=1,
            num_refiner_layers=1,
            ffn_dim=32,
            in_channels=4,
            audio_in_channels=4,
            text_dim=WIDTH,
            freq_dim=8,
            time_embed_hidden_dim=16,
            time_embed_dim=16,
            rope_freq_dim=2,
        ),
        vae=diffusers.AutoencoderKLMiniMaxH3(
            block_out_channels=(4,) * 6,
            layers_per_block=1,
            norm_num_groups=2,
            decoder_num_layers=1,
            decoder_num_attention_heads=2,
            decoder_attention_head_dim=8,
            **statistics,
        ),
        audio_vae=diffusers.AutoencoderKLMiniMaxH3Audio(
            encoder_dim=2,
            latent_dim=8,
            num_attention_heads=2,
            decoder_dim=8,
            decoder_rates=(40, 20),
            decoder_kernel_sizes=(80, 40),
            resblock_kernel_sizes=(3,),
            resblock_dilation_sizes=((1, 3),),
            **statistics,
        ),
    )
    prompt = {"prompt_embeds": torch.randn(1, 6, WIDTH), "text_token_tags": torch.ones(6).long()}
    return pipeline, _IMAGE | prompt | {"output": ["videos", "audio"]}


def generate(pipeline, arguments, device, generator=None):
    """The pipeline's tensors. The noise is the CPU's unless a generator is given."""
    moved = {k: v.to(device) if "embeds" in k else v for k, v in arguments.items()}
    result = pipeline(**moved, generator=generator or torch.Generator().manual_seed(0))
    return list(result.values())[: len(arguments.get("output", [None]))]
