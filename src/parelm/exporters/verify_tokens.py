"""Compares an export's tokenizer with its source's."""

from collections.abc import Callable

from parelm.core.errors import RunError
from parelm.models.io.folder import Bundle

# Prose, digits, contractions, code, runs of spaces and other scripts: where tokenizers tend to part ways.
PROBE_TEXT = (
    "The river had risen by morning, and nobody in the town could say when the bridge would open again. "
    "\"We'll wait,\" she said; it's 1,024 steps to the mill, or 3.5 km by road.\n\n"
    "def area(radius):\n    return 3.14159 * radius ** 2\t# in m²\n"
    "Zoë's café serves crème brûlée. Привет, мир! 你好，世界 🙂  The END of 2019's story.\n"
)


class MismatchError(RunError):
    pass


def compare_tokens(bundle: Bundle, encode: Callable[[str], list[int]], runtime: str) -> None:
    tokenizer = bundle.tokenizer
    text = PROBE_TEXT
    if tokenizer.family == "char":  # Runtimes differ in how many unknown tokens a foreign word becomes.
        text = "".join(character for character in text if character in tokenizer.tokens)
    if tokenizer.family == "byte_level":  # Elsewhere a space may be added after a special token.
        text += f"A <unk> word.{tokenizer.tokens[tokenizer.eos_id]}Next"
    ours, theirs = tokenizer.encode(text), encode(text)
    if ours != theirs:
        first = next((at for at, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), 0)
        raise MismatchError(
            f"{runtime} tokenizes differently, at {tokenizer.decode(ours[first : first + 4])!r}: "
            f"{theirs[first : first + 4]} in place of {ours[first : first + 4]}. Nothing was exported."
        )
