"""fastBPE, SentencePiece and WordPiece, against their own rules or libraries."""

import itertools

import pytest
import sentencepiece
import transformers

from parelm.core.errors import UserError
from parelm.data.tokenizers.base import Tokenizer
from parelm.data.tokenizers.training import TokenizerConfig, train_tokenizer

from support import tiny


def made(**settings):
    return train_tokenizer(
        TokenizerConfig(
            **{key: str(each) if hasattr(each, "name") else each for key, each in settings.items()}
        ),
        [tiny.story()],
    )


def fastbpe(folder, codes, pieces, **settings):
    (folder / "codes").write_text("".join(f"{merge} 9\n" for merge in codes))
    (folder / "vocab").write_text("".join(f"{piece} 9\n" for piece in pieces))
    return made(kind="fastbpe", source=folder / "codes", vocabulary=folder / "vocab", **settings)


def pieces_of(tokenizer, text):
    tokens = (tokenizer.tokens[index] for index in tokenizer.encode(text))
    return [each.removesuffix("</w>") if each.endswith((">", "]")) else f"{each}@@" for each in tokens]


def test_fastbpe_merges_by_rank_with_meads_ids(tmp_path):
    words = fastbpe(tmp_path, ["l o", "lo w</w>"], ["low", "lo@@", "w@@", "e@@", "r", "\0"])
    assert pieces_of(words, "low lower") == ["low", "lo@@", "w@@", "e@@", "r"]
    assert words.tokens[:6] == ["<PAD>", "<GO>", "<EOS>", "<UNK>", "[CLS]", "[MASK]"]
    assert words.encode("[CLS] low [MASK] <unk> <eos> z\n\n low\n") == [4, 6, 5, 3, 2, 3, 2, 6, 2]
    assert (words.vocab_size, words.pad_id, words.decode(words.encode("lower low"))) == (12, 0, "lower low ")


def test_a_piece_outside_the_vocabulary_is_split_back_also_after_a_reload(tmp_path):
    pieces = ["l@@", "<EOU>", "o@@", "w"]
    fastbpe(tmp_path, ["l o", "lo w</w>"], pieces, extra_tokens=["<EOU>", "<X>"], lowercase=True).save(
        tmp_path
    )
    assert Tokenizer.load(tmp_path).encode("LOW <EOU> <X>") == [5, 7, 8, 6, 4]


def applied(word, ranks, parts_of, known):
    """fastBPE's rule, as a plain loop."""
    symbols = [*word[:-1], word[-1] + "</w>"]
    while pairs := [pair for pair in itertools.pairwise(symbols) if pair in ranks]:
        best, merged = min(pairs, key=ranks.get), []
        while symbols:
            joins = tuple(symbols[:2]) == best
            merged.append("".join(symbols[: 1 + joins]))
            symbols = symbols[1 + joins :]
        symbols = merged

    def split(symbol):
        piece = symbol.removesuffix("</w>") if symbol.endswith("</w>") else f"{symbol}@@"
        if piece in known or symbol not in parts_of:
            return [known.get(piece, 3)]
        return [index for part in parts_of[symbol] for index in split(part)]

    return [index for symbol in symbols for index in split(symbol)]


@pytest.mark.data
def test_real_fastbpe_files_give_what_the_rule_gives(real_data):
    codes, vocabulary = (real_data / "formats/fastbpe" / name for name in ("codes.30k", "vocab.30k"))
    words = made(kind="fastbpe", source=codes, vocabulary=vocabulary)
    merges = [tuple(line.split(" ")[:2]) for line in codes.read_text("utf-8").split("\n")[:-1]]
    known = {
        line.split(" ")[0]: index
        for index, line in enumerate(vocabulary.read_text("utf-8").split("\n")[:-1], start=6)
    }
    ranks, parts_of = (
        {pair: rank for rank, pair in enumerate(merges)},
        {"".join(pair): pair for pair in reversed(merges)},
    )
    text = (real_data / "wikitext-2-raw/valid.txt").read_text("utf-8")[:200_000]
    distinct = sorted({*text.split(), *text.lower().split(), "<EOU>"})
    assert words.encode_batch(distinct) == [applied(word, ranks, parts_of, known) for word in distinct]
    assert words.vocab_size == len(known) + 6


SENTENCES = [
    "The cat sees  12 apples.",
    " Zoë counts\tthe ﬁrst café ",
    "Nobody 世界 doesn't\nlike it",
    "The<sep>cat <sep> sees",
]


@pytest.mark.parametrize("kind", ["unigram", "bpe"])
@pytest.mark.parametrize("bytes_too", [False, True])
def test_sentencepiece_gives_its_librarys_ids(kind, bytes_too, tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(tiny.story().splitlines()),
        model_prefix=tmp_path / "pieces",
        model_type=kind,
        vocab_size=60 + 256 * bytes_too,
        byte_fallback=bytes_too,
        hard_vocab_limit=False,
        user_defined_symbols=["<sep>"],
        minloglevel=2,
    )
    words = made(kind="sentencepiece", source=tmp_path / "pieces.model", extra_tokens="[MASK]")
    theirs = sentencepiece.SentencePieceProcessor(str(tmp_path / "pieces.model"))
    assert words.encode_batch(SENTENCES) == theirs.encode(SENTENCES)
    assert (words.eos_id, words.mask_id) == (theirs.eos_id(), len(theirs))
    assert words.decode(words.encode("The cat sees")) == " The cat sees"


@pytest.mark.data
def test_a_real_sentencepiece_model_gives_its_librarys_ids(real_data):
    path = real_data / "formats/sentencepiece/test_model.model"
    lines = (real_data / "wikitext-2-raw/valid.txt").read_text("utf-8").splitlines()[:600]
    assert made(kind="sentencepiece", source=path).encode_batch(
        lines
    ) == sentencepiece.SentencePieceProcessor(str(path)).encode(lines)


@pytest.mark.parametrize("lowercase", [False, True])
def test_wordpiece_gives_berts_ids(lowercase, tmp_path):
    tokens = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        "the",
        "The",
        "cat",
        "see",
        "##s",
        "zoe",
        ".",
        "12",
        "[unused0]",
    ]
    (tmp_path / "vocab.txt").write_text("\n".join(tokens), "utf-8")
    words = made(
        kind="wordpiece", source=tmp_path / "vocab.txt", lowercase=lowercase, extra_tokens="[unused0]"
    )
    theirs = transformers.BertTokenizer(
        {token: index for index, token in enumerate(tokens)}, do_lower_case=lowercase
    )
    assert words.encode_batch(SENTENCES) == theirs(SENTENCES, add_special_tokens=False).input_ids
    assert (words.pad_id, words.bos_id, words.eos_id, words.mask_id) == (0, 2, 3, 4)
    assert words.encode("cat [unused0]") == [7, 13]
    assert words.decode([5, 7, 8, 9]) == " the cat sees"


@pytest.mark.parametrize("kind", ["bpe", "byte", "char", "word"])
def test_our_own_kinds_lower_case_all_but_their_extra_tokens(kind):
    words = made(kind=kind, lowercase=True, extra_tokens=["<EOU>"], vocab_size=300 if kind == "bpe" else None)
    assert words.encode("The CAT<EOU>") == [*words.encode("the cat"), words.tokens.index("<EOU>")]
    assert words.decode(words.encode("The CAT")).strip() == "the cat"


@pytest.mark.parametrize(
    ("kind", "message"),
    [("fastbpe", "line 1 is not"), ("sentencepiece", "no unigram"), ("wordpiece", r"no \[UNK\]")],
)
def test_a_file_of_another_kind_is_refused(kind, message, text):
    with pytest.raises(UserError, match=message):
        made(kind=kind, source=text, **{"vocabulary": text} if kind == "fastbpe" else {})
