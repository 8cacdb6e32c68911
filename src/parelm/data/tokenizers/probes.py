"""Text on which two tokenizers are compared."""

import contextlib
from collections.abc import Callable, Iterator

from parelm.data.tokenizers.base import Tokenizer

Encode = Callable[[str], list[int]]

# A tokenizer that gets this wrong is of no use.
PLAIN_TEXT = (
    "The river had risen by morning, and nobody in the town could say when the bridge would open again."
)
# Prose, digits, contractions, code, runs of spaces and other scripts: where tokenizers tend to part ways.
PROBE_TEXT = (
    f"{PLAIN_TEXT} "
    "\"We'll wait,\" she said; it's 1,024 steps to the mill, or 3.5 km by road.\n\n"
    "def area(radius):\n    return 3.14159 * radius ** 2\t# in m²\n"
    "Zoë's café serves crème brûlée. Привет, мир! 你好，世界 🙂  The END of 2019's story.\n"
)
UNUSUAL_TEXTS = (
    " a leading space",
    "   three of them, and two at the end  ",
    "\nA line.\n\n\n\tA tab,\t\ttwo tabs\r\nand a carriage return.\r\n\r\n",
    "Steps:\n\n1. one\n  22. two \n 333. three" + " " * 37 + "far",
    "1234567 0.001 1e-9 $5,000.25 12:30:45 ٣٤٥ ४२ ½ Ⅷ ①",
    "I'M sure they'D say HE'LL go; o'clock, 'tis, y'all've",
    "it’s “quoted” – twice — «here»… ",
    "camelCase HTTPServer snake_case kebab-case iPhone ÉCOLE naïveÉtude Straße İstanbul",
    "https://example.org/a/b?c=d&e=%20#f\n//comment\n/* x */ a->b <= c != d; </p><br/>",
    "cafe\u0301 and A\u030angstro\u0308m, decomposed",
    "ﬁne Ｆｕｌｌ ｗｉｄｔｈ ｶﾀｶﾅ ™ \u212b",
    "no\u00a0break thin\u2009space wide\u3000space zero\u200bwidth soft\u00adhyphen \ufeffmark",
    "a bell\x07 an escape\x1b[0m a form\x0cfeed \ufffd",
    "Ελληνικά, українська, עברית, اَلْعَرَبِيَّة, می\u200cخواهم",
    "हिन्दी भाषा, বাংলা, தமிழ், ภาษาไทยที่นี่, Tiếng Việt",
    "日本語のテキスト、한국어 문장。中文２０２４年",
    "👩\u200d👩\u200d👧 👍🏽 🇳🇿 ❤\ufe0f 𝒳𝔂",
)
_ADDED_TOKENS_OF_A_KIND = 12
_SAMPLED_TOKENS = 1500
_TOKENS_IN_A_LINE = 15


def varied_texts(tokenizer: Tokenizer) -> list[str]:
    return [*UNUSUAL_TEXTS, *_around_added_tokens(tokenizer), *_from_vocabulary(tokenizer)]


def _around_added_tokens(tokenizer: Tokenizer) -> Iterator[str]:
    kinds: dict[tuple[bool, ...], list[str]] = {}
    for token in tokenizer.definition["added_tokens"]:
        flags = (token[flag] for flag in ("special", "normalized", "lstrip", "rstrip", "single_word"))
        kinds.setdefault((*flags, token["content"].isspace()), []).append(token["content"])
    half = _ADDED_TOKENS_OF_A_KIND // 2
    for tokens in kinds.values():
        for token in dict.fromkeys([*tokens[:half], *tokens[-half:]]):
            # SentencePiece writes a space as ▁, and no real text has the character itself.
            text = token.replace("▁", " ") if not token.strip("▁") else token
            yield from (f"{text}user", f"one{text}two", f"one {text} two", f"one\n{text}\n{text}{text}")


def _from_vocabulary(tokenizer: Tokenizer) -> Iterator[str]:
    """Reaches merges that no fixed text would."""
    words = []
    for piece in tokenizer.token_bytes[:: max(1, tokenizer.vocab_size // _SAMPLED_TOKENS)]:
        with contextlib.suppress(UnicodeDecodeError):
            if piece.decode().isprintable():
                words.append(piece.decode())
    for start in range(0, len(words), _TOKENS_IN_A_LINE):
        yield "So" + "".join(words[start : start + _TOKENS_IN_A_LINE])


def shortest_difference(text: str, first: Encode, second: Encode) -> str:
    """A short part of `text` that the two still tokenize differently."""
    while len(text) > 1 and first(text[:-1]) != second(text[:-1]):
        text = text[:-1]
    while len(text) > 1 and first(text[1:]) != second(text[1:]):
        text = text[1:]
    return text
