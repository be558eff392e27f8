"""A tokenizer, and a corpus that gives each step the same sequences however many ranks share it."""

import json
import random

from tokenizers import Tokenizer, models, pre_tokenizers

_WORDS = [f"w{number}" for number in range(200)]


def write_tokenizer(folder):
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    vocabulary = {word: number for number, word in enumerate([*special.values(), *_WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(special))
    return folder


def _documents(number, length):
    """Two, which with their first tokens fill one sequence. Each word predicts the next."""
    chance = random.Random(number)
    first = chance.randrange(length // 4, length * 3 // 4)
    for count in (first - 1, length - first - 1):
        start = chance.randrange(len(_WORDS))
        yield " ".join(_WORDS[(start + 7 * place) % len(_WORDS)] for place in range(count))


def write_corpus(folder, length, batch, steps, parts):
    """Each of `parts` ranks reads its own run of the file."""
    share = batch // parts
    order = (
        step * batch + part * share + row
        for part in range(parts)
        for step in range(steps)
        for row in range(share)
    )
    lines = (json.dumps({"text": text}) for number in order for text in _documents(number, length))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "data.json").write_text("\n".join(lines))
    return folder
