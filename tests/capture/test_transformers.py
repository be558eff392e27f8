import torch
import transformers

from tests.capture.test_steps import compare, is_replayed, pytestmark  # noqa: F401

SIZES = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def test_decoding_with_a_static_cache():
    def job(wrap):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)).to("tpu").eval()

        @wrap
        @torch.no_grad()
        def decode(ids, cache):
            logits = model(ids, cache=cache).logits[:, -1]
            return logits.argmax(-1, keepdim=True), logits

        results = []
        for length in (3, 5):
            cache = transformers.StaticCache(model.config, max_cache_len=16)
            token = torch.randint(32, (1, length)).to("tpu")
            for _ in range(7):
                token, logits = decode(token, cache)
                results.append(logits)
        assert is_replayed(lambda: decode(token, cache)) == (wrap is torch.tpu.capture)
        return results

    compare(job)


def test_training_on_a_tokenizers_batches_with_masks():
    def job(wrap):
        config = transformers.BertConfig(**SIZES)
        model = transformers.BertForSequenceClassification(config).to("tpu")
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-4)
        scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 2, 20)

        @wrap
        def step(batch):
            output = model(**batch)
            output.loss.backward()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            return output

        def batch(kept):
            mask = (torch.arange(6) < torch.tensor([[6], [kept]])).long()
            data = {"input_ids": torch.randint(32, (2, 6)), "labels": torch.randint(2, (2,))}
            return transformers.BatchEncoding(data | {"attention_mask": mask}).to("tpu")

        losses = [step(batch(kept)).loss for kept in (3, 6, 6, 6, 2, 4, 5)]
        last = batch(1)
        assert is_replayed(lambda: step(last)) == (wrap is torch.tpu.capture)
        return losses

    compare(job)
