"""Teach a language model to add, with LoRA: python examples/fine_tune.py [STEPS]"""

import sys

import peft
import torch
import transformers

import torchtpu  # noqa: F401

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

torch.tpu.set_eager_mode("fused")
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")
model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=8))

sums = [f"{a} plus {b} makes {a + b}." for a in range(10, 50) for b in range(10, 50)]
arguments = transformers.TrainingArguments(
    "build/fine_tuned",
    max_steps=int(sys.argv[1]) if len(sys.argv) > 1 else 40,
    learning_rate=1e-3,
    logging_steps=10,
    report_to="none",
)
trainer = transformers.Trainer(  # It finds the device by itself.
    model,
    arguments,
    transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    train_dataset=[tokenizer(text) for text in sums],
)
trainer.train()
trainer.save_model()
print(f"Trained on {torch.tpu.get_device_name()}, and saved to {arguments.output_dir}")
