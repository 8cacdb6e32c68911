"""Other tools' tokenizer files, as `tokenizers` pipelines with the same ids: fastBPE, SentencePiece, WordPiece."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from parelm.core.errors import UserError
from parelm.data.readers.decoding import as_lines, opened, read_blocks, read_lines
from parelm.data.tokenizers.base import MASK, RESPELLINGS, WORD_END, Tokenizer, numbered

_MEAD_TOKENS = {"pad_token": "<PAD>", "go_token": "<GO>", "eos_token": "<EOS>", "unk_token": "<UNK>"}
MEAD_EXTRA_TOKENS = ("[CLS]", MASK)
_LINE_END = "\ue000"  # A private character, which stands for a line break while text is split at spaces.
_BERT_TOKENS = {
    "pad_token": "[PAD]",
    "unk_token": "[UNK]",
    "bos_token": "[CLS]",
    "eos_token": "[SEP]",
    "mask_token": MASK,
}


def _counted_lines(path: Path, fields: int, form: str) -> Iterator[list[str]]:
    """fastBPE splits text at spaces and line feeds alone, so a token may be any other character."""
    for number, line in enumerate(as_lines(read_blocks(path, verbatim=True), path), start=1):
        parts = line.rstrip(" \r\n").split(" ")
        if len(parts) == fields + 1 and parts[-1].isdecimal() and (fields == 1 or all(parts)):
            yield parts[:-1]
        elif line.strip():
            raise UserError(f"{path}, line {number} is not '{form}'. Give a file that fastBPE wrote.")


def fastbpe_tokenizer(codes: Path, vocabulary: Path, extra_tokens: Sequence[str]) -> Tokenizer:
    """With MEAD's ids. Pieces that merges make and the vocabulary lacks get further ids, and are respelled."""
    merges = list(
        dict.fromkeys((left, right) for left, right in _counted_lines(codes, 2, "left right count"))
    )
    pieces = [piece for (piece,) in _counted_lines(vocabulary, 1, "token count")]
    if not pieces:
        raise UserError(f"{vocabulary} is empty. Give the vocabulary that fastBPE's getvocab wrote.")
    special = [*_MEAD_TOKENS.values(), *extra_tokens]
    in_file = set(pieces) - set(_MEAD_TOKENS.values())

    def symbol(piece: str) -> str:
        return piece if piece in special else piece[:-2] if piece.endswith("@@") else piece + WORD_END

    ids = numbered(map(symbol, [*(token for token in special if token not in in_file), *pieces]))
    parts_of = {left + right: (left, right) for left, right in reversed(merges)}
    aliases = {"<unk>": "<UNK>", "<eos>": "<EOS>", _LINE_END + WORD_END: "<EOS>"}

    def respelled(name: str) -> list[int]:
        if name in ids or name not in parts_of:
            return [ids.get(aliases.get(name, name), ids["<UNK>"])]
        return [index for part in parts_of[name] for index in respelled(part)]

    symbols = numbered([*ids, *aliases, *(part for pair in merges for part in (*pair, "".join(pair)))])
    backend = tokenizers.Tokenizer(
        models.BPE(symbols, merges, unk_token="<UNK>", end_of_word_suffix=WORD_END)
    )
    backend.normalizer = normalizers.Replace(Regex(r"\s*\n\s*"), f" {_LINE_END} ")
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.decoder = decoders.BPEDecoder(WORD_END)
    backend.add_special_tokens(
        [AddedToken(token, normalized=False) for token in (*special, "<unk>", "<eos>")]
    )
    settings: dict[str, Any] = {key: token for key, token in _MEAD_TOKENS.items() if key != "go_token"}
    settings[RESPELLINGS] = [respelled(name) for name in list(symbols)[len(ids) :]]
    return Tokenizer(backend, settings | {"pairs": {"target_begin": _MEAD_TOKENS["go_token"]}})


def wordpiece_tokenizer(path: Path, lowercase: bool) -> Tokenizer:
    """From BERT's vocab.txt."""
    lines = [line.rstrip("\n") for line in read_lines(path)]
    ids = {token: index for index, token in enumerate(lines) if token}
    for needed in ("[UNK]", "[CLS]", "[SEP]"):
        if needed not in ids:
            raise UserError(f"{path} has no {needed}. Give a BERT vocabulary, with one token on each line.")
    backend = tokenizers.Tokenizer(models.WordPiece(ids, unk_token="[UNK]"))
    backend.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.post_processor = processors.BertProcessing(("[SEP]", ids["[SEP]"]), ("[CLS]", ids["[CLS]"]))
    backend.decoder = decoders.WordPiece()
    settings = {key: token for key, token in _BERT_TOKENS.items() if token in ids}
    backend.add_special_tokens(list(settings.values()))
    return Tokenizer(backend, settings)


def sentencepiece_tokenizer(path: Path) -> Tokenizer:
    from google.protobuf.message import DecodeError
    from sentencepiece import sentencepiece_model_pb2 as messages

    proto = messages.ModelProto()
    with opened(path) as file:
        try:
            proto.ParseFromString(file.read())
        except DecodeError:
            proto.Clear()
    trainer, kinds = proto.trainer_spec, messages.ModelProto.SentencePiece
    if not proto.pieces or trainer.model_type not in (trainer.UNIGRAM, trainer.BPE):
        raise UserError(f"{path} is no unigram or BPE model of SentencePiece. Give its .model file.")
    if trainer.treat_whitespace_as_suffix:
        raise UserError(f"{path} puts spaces at the ends of pieces, which is not supported. Use another.")
    names = [piece.piece for piece in proto.pieces]
    backend = tokenizers.Tokenizer(_sentencepiece_model(proto, trainer.model_type == trainer.BPE))
    rules, steps = proto.normalizer_spec, list[normalizers.Normalizer]()
    if rules.precompiled_charsmap:
        steps.append(normalizers.Precompiled(rules.precompiled_charsmap))
    if rules.remove_extra_whitespaces:
        # A leading space stays to serve as the prefix, which is only added where the text began.
        ends = r" +\z" if rules.add_dummy_prefix else r"\A +| +\z"
        steps += [normalizers.Replace(Regex(ends), ""), normalizers.Replace(Regex(" {2,}"), " ")]
    backend.normalizer = normalizers.Sequence(steps)
    scheme = "first" if rules.add_dummy_prefix else "never"
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=trainer.split_by_whitespace)
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace(prepend_scheme=scheme)])
    chosen = {"unk_token": trainer.unk_id, "eos_token": trainer.eos_id, "pad_token": trainer.pad_id}
    settings = {"eos_token": "</s>"} | {key: names[index] for key, index in chosen.items() if index >= 0}
    controls = [piece.piece for piece in proto.pieces if piece.type in (kinds.CONTROL, kinds.UNKNOWN)]
    backend.add_special_tokens([*controls, settings["eos_token"]])
    backend.add_tokens([piece.piece for piece in proto.pieces if piece.type == kinds.USER_DEFINED])
    return Tokenizer(backend, settings)


def _sentencepiece_model(proto: Any, is_bpe: bool) -> models.Model:
    trainer, scores = proto.trainer_spec, {piece.piece: piece.score for piece in proto.pieces}
    if not is_bpe:
        return models.Unigram(list(scores.items()), trainer.unk_id, trainer.byte_fallback)
    # SentencePiece joins whichever neighbors make the best piece, so every way to halve one is a merge.
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(scores, key=lambda piece: -scores[piece])
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]
    unknown = proto.pieces[trainer.unk_id].piece
    return models.BPE(
        numbered(scores), merges, unk_token=unknown, fuse_unk=True, byte_fallback=trainer.byte_fallback
    )
