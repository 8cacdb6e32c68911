"""Figures as people read them."""


def format_bytes(size: float) -> str:
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= factor:
            return f"{size / factor:.{1 if size >= 10 * factor else 2}f} {unit}"
    return f"{size:.0f} B"


def format_rate(rate: dict[str, float]) -> str:
    """The median, and half the range between the slowest and the fastest round."""
    return f"{rate['median']:,.0f} ±{(rate['high'] - rate['low']) / 2 / rate['median']:.0%}"
