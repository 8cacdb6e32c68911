"""Begin and end tokens, chat templates and sampling settings, in GGUF's keys."""

import re

import gguf

from parelm.core.errors import warn_once
from parelm.data.tokenizers.base import Tokenizer
from parelm.data.tokenizers.generation import sampling_of, unapplied
from parelm.exporters.gguf.task_vocabulary import closing_id
from parelm.runtimes.llamacpp import END_TOKENS_KEY

# llama.cpp stops at a token of any of these names, whatever the file says.
_END_NAMES = frozenset(
    "<|eot_id|> <|eot|> <|im_end|> <|end|> <|return|> <|call|> <|flush|> <|calls|> <end_of_turn> <|endoftext|> "  # noqa: SIM905
    "</s> <|eom_id|> <EOT> _<EOT> [EOT] [EOS] <|end_of_text|> <end_of_utterance> <eos> <turn|> <|tool_response> "
    "<｜end▁of▁sentence｜> [e~[ <|ifm|im_end|>".split()
)
# Except that it goes on past the first of each of these, in a vocabulary that has the others too.
_NO_END_BESIDE = (
    ("<|end|>", "<|return|>", "<|call|>"),
    ("<|end|>", "<|flush|>", "<|calls|>"),
    ("</s>", "<|tool_response>"),
)
# It also stops at the token under each of these keys. Those for infilling are free unless a token has the name.
_END_KEYS = {
    "eot": (),
    "eom": (),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}
_INFILL_NAMES = ("<PRE>", "<SUF>", "<MID>", "▁<PRE>", "▁<SUF>", "▁<MID>")
_PHI3_NAME = re.compile(r"(phi)-?(3)", re.IGNORECASE)
_PHI3_KEEPS_SPACES = {"<unk>", "<s>", "<|endoftext|>"}


def add_special_tokens(writer: gguf.GGUFWriter, tokenizer: Tokenizer) -> None:
    writer.add_bos_token_id(tokenizer.named_bos_id)
    writer.add_eos_token_id(closing_id(tokenizer))
    for key, index in _end_keys(tokenizer).items():
        writer.add_uint32(f"tokenizer.ggml.{key}_token_id", index)
    writer.add_string(END_TOKENS_KEY, " ".join(map(str, tokenizer.end_ids)))
    unknown = tokenizer.named_id("unk_token") if tokenizer.unknown_id is None else tokenizer.unknown_id
    for add, found in (
        (writer.add_unk_token_id, unknown),
        (writer.add_pad_token_id, tokenizer.named_id("pad_token")),
        (writer.add_sep_token_id, tokenizer.named_id("sep_token")),
        (writer.add_mask_token_id, tokenizer.named_id("mask_token")),
    ):
        if found is not None:
            add(found)
    writer.add_add_bos_token(tokenizer.bos_id is not None)
    writer.add_add_eos_token(tokenizer.frame[1] == [closing_id(tokenizer)])
    if templates := tokenizer.settings.get("chat_template"):
        writer.add_chat_template(templates)
    _add_sampling(writer, tokenizer)
    _fit_name(writer, tokenizer)


def _add_sampling(writer: gguf.GGUFWriter, tokenizer: Tokenizer) -> None:
    adders = {
        "temperature": writer.add_sampling_temp,
        "top_k": writer.add_sampling_top_k,
        "top_p": writer.add_sampling_top_p,
        "min_p": writer.add_sampling_min_p,
        "repetition_penalty": writer.add_sampling_penalty_repeat,
    }
    for key, value in sampling_of(tokenizer.generation).items():
        adders[key](int(value) if key == "top_k" else float(value))
    if lost := unapplied(tokenizer.generation):
        warn_once(f"GGUF has no place for the generation settings {', '.join(lost)}. Set them where it runs")
    if suppressed := tokenizer.generation.get("suppress_tokens"):
        writer.add_array("tokenizer.ggml.suppress_tokens", suppressed)


def _end_keys(tokenizer: Tokenizer) -> dict[str, int]:
    """Tokens that llama.cpp does not know by name have the first claim."""
    known = set(tokenizer.tokens)
    others = [index for index in tokenizer.end_ids if index != tokenizer.eos_id]
    unnamed = [index for index in others if tokenizer.tokens[index] not in _END_NAMES]
    free = [key for key, names in _END_KEYS.items() if known.isdisjoint(names)]
    claims = [*unnamed, *(index for index in others if index not in unnamed)]
    return dict(zip(free[: max(1, len(unnamed))], claims, strict=False))


def unexpressed_ends(tokenizer: Tokenizer) -> list[str]:
    """The end tokens at which llama.cpp will not stop."""
    known = set(tokenizer.tokens)
    keyed = {tokenizer.tokens[index] for index in (tokenizer.eos_id, *_end_keys(tokenizer).values())}
    stops = {*keyed, *_END_NAMES, *(name for names in _END_KEYS.values() for name in names)}
    stops -= {names[0] for names in _NO_END_BESIDE if known.issuperset(names)}
    return [tokenizer.tokens[index] for index in tokenizer.end_ids if tokenizer.tokens[index] not in stops]


def control_names(tokenizer: Tokenizer) -> set[str]:
    """The tokens that llama.cpp takes for control tokens, of whatever type they are."""
    known = set(tokenizer.tokens)
    names = {*_END_NAMES, *_INFILL_NAMES, *(name for names in _END_KEYS.values() for name in names)}
    return (names & known) - ({"</s>"} if "<|tool_response>" in known else set())


def strips_as_phi3(tokenizer: Tokenizer) -> bool:
    """GGUF has no rstrip. llama.cpp applies Phi-3's choice of it to a model that has Phi-3 in its name."""
    added = {token["content"]: token["rstrip"] for token in tokenizer.definition["added_tokens"]}
    return added.keys() >= {*_PHI3_KEEPS_SPACES, "</s>"} and all(
        strips == (token not in _PHI3_KEEPS_SPACES) for token, strips in added.items()
    )


def _fit_name(writer: gguf.GGUFWriter, tokenizer: Tokenizer) -> None:
    """With that name and another tokenizer, llama.cpp would drop spaces or fail to load the file."""
    written = writer.kv_data[0].pop(gguf.Keys.General.NAME, None)
    name = "" if written is None else written.value
    if not strips_as_phi3(tokenizer):
        name = _PHI3_NAME.sub(r"\1 \2", name)
    elif not _PHI3_NAME.search(name):
        name = f"{name} (Phi-3 tokenizer)".lstrip()
    if name:
        writer.add_name(name)
