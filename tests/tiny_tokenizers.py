"""Tiny transformers tokenizers of the two kinds that Llama models use, built with no download.

Both start with the special tokens below, put a BOS before a prompt, and have exactly `vocab_size` tokens.
"""

from itertools import product
from string import ascii_lowercase

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

UNK, BOS, EOS = 0, 1, 2
SPECIAL_TOKENS = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
CHAT_TEMPLATE = (
    "{{ bos_token }}"
    "{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def byte_level(vocab_size=320, chat_template=CHAT_TEMPLATE):
    """Byte-level BPE, as in Llama 3 and SmolLM2. Takes from 259 to 961 tokens."""
    tokenizer = Tokenizer(_bpe(sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġ", vocab_size))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return _wrap(tokenizer, chat_template)


def metaspace(vocab_size=320, chat_template=CHAT_TEMPLATE):
    """SentencePiece-style BPE with byte fallback, as in Llama 2 and Vicuna. Takes from 286 to 988 tokens."""
    alphabet = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", *ascii_lowercase]
    tokenizer = Tokenizer(_bpe(alphabet, "▁", vocab_size, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    return _wrap(tokenizer, chat_template)


def _bpe(alphabet, space, vocab_size, **options):
    tokens = [*SPECIAL_TOKENS.values(), *alphabet]
    pairs = list(product(space + ascii_lowercase, ascii_lowercase))
    if not len(tokens) <= vocab_size <= len(tokens) + len(pairs):
        raise ValueError(f"vocab_size must be from {len(tokens)} to {len(tokens) + len(pairs)}")
    merges = pairs[: vocab_size - len(tokens)]
    tokens += map("".join, merges)
    return models.BPE({token: index for index, token in enumerate(tokens)}, merges, **options)


def _wrap(tokenizer, chat_template):
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=chat_template, **SPECIAL_TOKENS)
