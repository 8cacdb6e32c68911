"""Figures as people read and write them."""

import re

_SIZE = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?))?(b?)", re.IGNORECASE)


def parse_bytes(text: str) -> int:
    """`80MB` is 80 million, and `80 MiB` is 80·2²⁰."""
    match = _SIZE.fullmatch(text.strip())
    if match is None:
        raise ValueError(f"'{text}' is no size. Write one such as 80MB, 80 MiB or 500kB")
    power = "_kmgt".index((match[2] or "_").lower())
    return round(float(match[1]) * (1024 if match[3] else 1000) ** power)


def format_bytes(size: float) -> str:
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= factor:
            return f"{size / factor:.{1 if size >= 10 * factor else 2}f} {unit}"
    return f"{size:.0f} B"


def format_change(share: float) -> str:
    """`+2.7%`, or from ten times the first figure on, `12x`."""
    return f"{share:+.1%}" if share < 9 else f"{1 + share:,.0f}x"


def format_throughput(throughput: dict[str, float] | None) -> str:
    """The median, and half the range between the slowest and the fastest round."""
    if throughput is None:
        return ""
    return f"{throughput['median']:,.0f} ±{(throughput['high'] - throughput['low']) / 2 / throughput['median']:.0%}"
