"""A tokenizer for the tiny models, and text for it."""

import random
import shutil

WORDS = ["<unk>", "<s>", "</s>", "user", "assistant", ":", "yes", "no", *(f"w{index}" for index in range(56))]
# The options for a calibration and for an evaluation that take a second or two on a tiny model.
QUICK_CALIBRATION = {"samples": 4, "sequence_length": 32, "generated_samples": 0, "device": "cpu"}
QUICK_EVALUATION = {"samples": 4, "sequence_length": 32, "device": "cpu"}


def with_tokenizer(source, folder):
    """Copy a model into `folder`, and give it a tokenizer that has one token for each of `WORDS`."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, unk_token="<unk>", bos_token="<s>", eos_token="</s>")
    tokenizer.add_tokens(WORDS[8:])  # for some model types, transformers keeps only these and builds its own class
    tokenizer.chat_template = "{% for message in messages %}{{ message.role }} : {{ message.content }} {% endfor %}"
    tokenizer.save_pretrained(shutil.copytree(source, folder))
    return folder


def babble(count, seed=0):
    """Return `count` random words. Some are far commoner than others, as in real text."""
    words = WORDS[6:]
    frequencies = [1 / rank for rank in range(1, len(words) + 1)]
    return " ".join(random.Random(seed).choices(words, frequencies, k=count))


def with_text(source, folder):
    """Copy a model into `folder` with a tokenizer. Returns the copy, a text to calibrate on, and one to measure on."""
    model = with_tokenizer(source, folder / "model")
    texts = [folder / "seen.txt", folder / "unseen.txt"]
    for seed, path in enumerate(texts):
        path.write_text(babble(5000, seed))
    return model, *texts
