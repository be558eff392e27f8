"""Chat with a language model: python examples/chat.py [MODEL]"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import torchtpu  # noqa: F401

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
torch.tpu.set_eager_mode("fused")
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, device_map="tpu")
streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)

print(f"{name} on {torch.tpu.get_device_name()}. Type a message, or Ctrl-D to leave.")
chat = []
for message in sys.stdin:
    chat.append({"role": "user", "content": message.strip()})
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**prompt.to("tpu"), max_new_tokens=200, streamer=streamer)
    answer = tokenizer.decode(tokens[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)
    chat.append({"role": "assistant", "content": answer})
