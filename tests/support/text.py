"""A tokenizer for the tiny models, and text for it."""

import random
import shutil

WORDS = ["<unk>", "<s>", "</s>", "user", "assistant", ":", "yes", "no", *(f"w{at}" for at in range(56))]


def with_tokenizer(source, folder):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, unk_token="<unk>", bos_token="<s>", eos_token="</s>")
    tokenizer.add_tokens(WORDS[8:])  # for some model types, transformers keeps only these and builds its own class
    tokenizer.chat_template = "{% for each in messages %}{{ each.role }} : {{ each.content }} {% endfor %}"
    tokenizer.save_pretrained(shutil.copytree(source, folder))
    return folder


def babble(count, seed=0):
    """Some words are far commoner than others, as in real text."""
    return " ".join(random.Random(seed).choices(WORDS[6:], [1 / rank for rank in range(1, 59)], k=count))
