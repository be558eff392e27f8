import peft
import pytest
import torch
import trl
from accelerate import Accelerator
from datasets import Dataset
from transformers import AutoTokenizer

from tests.helpers import assert_same
from tests.libraries.tiny import language_model, losses_of, sequences, trainer_for

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"gradient_accumulation_steps": 2, "gradient_checkpointing": True}, 1e-3),
        ({"bf16": True}, 3e-2),
    ],
)
def test_the_trainer_gives_the_cpus_losses(options, tolerance, tmp_path, fused):
    expected = losses_of(trainer_for(language_model(), tmp_path, use_cpu=True, **options))
    trainer = trainer_for(language_model(), tmp_path, **options)
    assert losses_of(trainer) == pytest.approx(expected, rel=tolerance)
    assert trainer.model.device.type == "tpu"


def test_the_trainer_compiles_although_it_asks_for_inductor(tmp_path):
    expected = losses_of(trainer_for(language_model(), tmp_path, use_cpu=True))
    trainer = trainer_for(language_model(), tmp_path, torch_compile=True)
    assert losses_of(trainer) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("has_adapters", [False, True])
def test_a_run_with_dropout_resumes_to_the_same_losses(has_adapters, tmp_path):
    def run(**options):
        model = language_model(attention_dropout=0.3)
        if has_adapters:
            model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["v_proj"]))
        trainer = trainer_for(model, tmp_path, save_strategy="steps", save_steps=2)
        return losses_of(trainer, **options)

    assert run() == run(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))


def test_lora_trains_saves_and_merges(tmp_path):
    def train(**options):
        settings = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
        model = peft.get_peft_model(language_model(), settings)
        return losses_of(trainer_for(model, tmp_path, **options)), model.eval()

    expected, reference = train(use_cpu=True)
    losses, model = train()
    assert losses == pytest.approx(expected, rel=1e-3)
    model.save_pretrained(tmp_path)
    base = language_model().to("tpu")
    merged = peft.PeftModel.from_pretrained(base, tmp_path).merge_and_unload()
    ids = sequences(4)
    assert_same(merged(ids.to("tpu")).logits, reference(ids).logits, rtol=1e-2, atol=1e-2)
    on_the_cpu = peft.PeftModel.from_pretrained(language_model(), tmp_path)
    assert_same(on_the_cpu(ids).logits, reference(ids).logits, rtol=1e-2, atol=1e-2)


def test_accelerate_accumulates_in_bfloat16_and_restores_its_state(tmp_path):
    accelerator = Accelerator(mixed_precision="bf16", gradient_accumulation_steps=2)
    model = language_model(attention_dropout=0.3).train()
    loader = torch.utils.data.DataLoader(sequences(16), 4)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    def epoch():
        for ids in loader:
            assert ids.device.type == "tpu"
            with accelerator.accumulate(model):
                accelerator.backward(loss := model(ids, labels=ids).loss)
                optimizer.step()
                optimizer.zero_grad()
            yield loss.item()

    first = list(epoch())
    accelerator.save_state(tmp_path)
    second = list(epoch())
    accelerator.load_state(tmp_path)
    assert list(epoch()) == second
    assert sum(second) < sum(first)


def test_trl_fine_tunes_as_on_the_cpu(tmp_path):
    def run(**options):
        options |= {"max_steps": 2, "logging_steps": 1, "bf16": False, "learning_rate": 1e-2}
        trainer = trl.SFTTrainer(
            language_model(),
            trl.SFTConfig(str(tmp_path), per_device_train_batch_size=4, **options),
            train_dataset=Dataset.from_dict({"input_ids": sequences(8).tolist()}),
            processing_class=AutoTokenizer.from_pretrained("distilbert/distilgpt2"),
        )
        return losses_of(trainer), trainer.model.device.type

    expected, _ = run(use_cpu=True)
    assert run() == (pytest.approx(expected, rel=1e-3), "tpu")
