"""Small tokenizers that are built as those of pretrained models are."""

import tokenizers
import transformers

from parelm.data.tokenizers.base import Tokenizer
from parelm.exporters.verify_tokens import PROBE_TEXT

from support import tiny


def sentencepiece_style():
    """A BPE with byte fallback and a begin token, as Llama 2 and its descendants have."""
    trained = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    trained.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    specials = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=380, special_tokens=specials, show_progress=False)
    trained.train_from_iterator(tiny.story().splitlines(), trainer)
    model = Tokenizer(trained, {"eos_token": "</s>"}).definition["model"]
    merges = [tuple(merge) for merge in model["merges"]]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(model["vocab"], merges, unk_token="<unk>", byte_fallback=True)
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = tokenizers.decoders.Sequence(
        [tokenizers.decoders.ByteFallback(), tokenizers.decoders.Metaspace()]
    )
    backend.add_special_tokens(specials[:3])
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return Tokenizer(backend, {"eos_token": "</s>", "bos_token": "<s>"})


def qwen_style():
    backend = tiny.tokenizer(text=tiny.story() + PROBE_TEXT * 99, vocab_size=500).backend
    backend.pre_tokenizer = transformers.Qwen2Tokenizer().backend_tokenizer.pre_tokenizer
    return Tokenizer(backend, {"eos_token": "<|endoftext|>"})
