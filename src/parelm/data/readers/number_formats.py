"""A spreadsheet's number as its format shows it (ECMA-376, 18.8.31), with English names and separators."""

import datetime
import functools
import itertools
import operator
import re
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction

_TOKEN = re.compile(
    r'"[^"]*"|[\\_*].|\[[^\]]*\]|general|am/pm|a/p|e[+-]|y+|m+|d+|h+|s+|.', re.IGNORECASE | re.DOTALL
)
_OF_TIME = re.compile(r"y+|m+|d+|h+|s+|\[(h+|m+|s+)\]", re.IGNORECASE)
_CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=)(-?\d+(?:\.\d+)?)\]")
_COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "=": operator.eq,
    "<>": operator.ne,
}
_DIGITS = frozenset("0#?")
_ROUNDING = Context(prec=400, rounding=ROUND_HALF_UP)  # No float has more digits.
_MONTHS = "January February March April May June July August September October November December"
_DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
_SECONDS = {"h": 3600, "m": 60, "s": 1}
_LAST_DAY = 2_957_000  # In the year 9999, from either epoch.


def shown(number: float, code: str, epoch: datetime.datetime) -> str:
    """`epoch` is the day from which the workbook counts its dates."""
    tokens, has_sign = _section_for(number, _sections(code))
    if any(map(_OF_TIME.fullmatch, tokens)):
        return _as_time(number, tokens, epoch).strip() if 0 <= number < _LAST_DAY else _general(number)
    text = _as_number(abs(number), tokens).strip()
    return f"-{text}" if number < 0 and not has_sign and re.search("[1-9]", text) else text


def _general(number: float) -> str:
    """Excel keeps 15 digits. It shows fewer in a narrow column, which is no part of the data."""
    return str(int(number)) if number == int(number) and abs(number) < 1e21 else f"{number:.15g}"


@functools.lru_cache(maxsize=256)
def _sections(code: str) -> list[list[str]]:
    """The tokens of each. The fourth is for text, which is never changed."""
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(code):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return [tokens for tokens in sections[:3] if "@" not in tokens] or [["General"]]


def _section_for(number: float, sections: list[list[str]]) -> tuple[list[str], bool]:
    """With whether it shows a negative number's sign in its own way."""
    conditions = [next(filter(None, map(_CONDITION.fullmatch, tokens)), None) for tokens in sections]
    if any(conditions):
        for tokens, condition in zip(sections, conditions, strict=True):
            if condition is None or _COMPARISONS[condition[1]](number, float(condition[2])):
                return tokens, False
        return ["General"], False
    if number < 0 and len(sections) > 1:
        return sections[1], True
    return sections[2 if number == 0 and len(sections) > 2 else 0], False


def _literal(token: str) -> str:
    if len(token) == 1:
        return token
    if token.startswith("[$"):  # A currency, and then its locale.
        return token[2:-1].partition("-")[0]
    return {'"': token[1:-1], "\\": token[1], "_": " ", "*": "", "[": ""}.get(token[0], token)


def _as_number(number: float, tokens: list[str]) -> str:
    places = [at for at, token in enumerate(tokens) if token in _DIGITS]
    if not places:
        return "".join(
            _general(number) if token.lower() == "general" else _literal(token) for token in tokens
        )
    value = Decimal(_general(number)) * 100 ** tokens.count("%")
    if fraction := re.search(r"([0#?]+ +)?[0#?]+/(\d*[1-9]\d*|[0#?]+)", "".join(tokens)):
        return _as_fraction(Fraction(value), fraction[2], has_whole=bool(fraction[1]))
    marks = [at for at, token in enumerate(tokens) if token.lower() in ("e+", "e-")]
    if not marks:
        return _as_decimal(value, tokens)
    mantissa, mark, rest = tokens[: marks[0]], tokens[marks[0]], tokens[marks[0] + 1 :]
    whole = list(itertools.takewhile(".".__ne__, mantissa))
    step = max(1, sum(token in _DIGITS for token in whole))
    rounded = Context(prec=sum(token in _DIGITS for token in mantissa) or 1, rounding=ROUND_HALF_UP).plus(
        value
    )
    exponent = rounded.adjusted() // step * step if value else 0
    sign = "-" if exponent < 0 else mark[1].strip("-")
    return (
        f"{_as_decimal(value.scaleb(-exponent), mantissa)}{mark[0]}{sign}{_filled(str(abs(exponent)), rest)}"
    )


def _as_fraction(value: Fraction, denominator: str, has_whole: bool) -> str:
    is_fixed = denominator.strip("0#?") != ""
    parts = int(denominator) if is_fixed else value.limit_denominator(10 ** len(denominator) - 1).denominator
    whole, rest = divmod(round(value * parts), parts) if has_whole else (0, round(value * parts))
    return f"{whole or ''} {rest}/{parts}" if rest else str(whole)


def _as_decimal(value: Decimal, tokens: list[str]) -> str:
    """A comma between digits groups thousands, and one after them divides by a thousand."""
    places = [at for at, token in enumerate(tokens) if token in _DIGITS] or [0]
    is_grouped = "," in tokens[places[0] : places[-1]]
    value = value.scaleb(-3 * len(list(itertools.takewhile(",".__eq__, tokens[places[-1] + 1 :]))))
    tokens = [token for token in tokens if token != ","]
    point = tokens.index(".") if "." in tokens else len(tokens)
    before, after = tokens[:point], tokens[point + 1 :]
    unit = Decimal(1).scaleb(-min(30, sum(token in _DIGITS for token in after)))
    whole, _, decimals = f"{value.quantize(unit, context=_ROUNDING):f}".partition(".")
    whole = whole.lstrip("0")
    digits = iter(decimals.rstrip("0"))
    tail = (next(digits, token.strip("#?")) if token in _DIGITS else _literal(token) for token in after)
    if is_grouped and len(whole) > 3:
        whole = f"{int(whole):,}"
    return _filled(whole, before) + "." * (point < len(tokens)) + "".join(tail)


def _filled(digits: str, tokens: list[str]) -> str:
    """The digits take the placeholders from the right, and the first placeholder takes all that are left."""
    first = next((at for at, token in enumerate(tokens) if token in _DIGITS), None)
    if first is None:
        return "".join(map(_literal, tokens)) + digits
    parts = []
    for at in reversed(range(len(tokens))):
        if tokens[at] in _DIGITS:
            digits, taken = ("", digits) if at == first else (digits[:-1], digits[-1:])
            parts.append(taken or tokens[at].strip("#?"))
        else:
            parts.append(_literal(tokens[at]))
    return "".join(reversed(parts))


def _as_time(days: float, tokens: list[str], epoch: datetime.datetime) -> str:
    lowered = [token.lower() for token in tokens]
    decimals = min(6, tokens.count("0"))
    elapsed = datetime.timedelta(seconds=round(days * 86400, decimals))
    # Excel takes 1900 for a leap year.
    moment = epoch + elapsed + datetime.timedelta(days=1 if epoch.year < 1900 and days < 60 else 0)
    has_noon = "am/pm" in lowered or "a/p" in lowered
    units = [(at, token.strip("[]")[0]) for at, token in enumerate(lowered) if _OF_TIME.fullmatch(token)]
    # An m after hours or before seconds is minutes.
    minutes = {at for (_, earlier), (at, _) in itertools.pairwise(units) if earlier == "h"}
    minutes |= {at for (at, _), (_, later) in itertools.pairwise(units) if later == "s"}
    subseconds = iter(f"{moment.microsecond:06d}")

    def part(at: int, token: str) -> str:
        if token in ("am/pm", "a/p"):
            return tokens[at].upper().split("/")[moment.hour >= 12]
        if not _OF_TIME.fullmatch(token):
            return next(subseconds, "0") if token == "0" else _literal(tokens[at])
        if token[0] == "[":
            return str(int(elapsed.total_seconds()) // _SECONDS[token[1]]).zfill(len(token) - 2)
        if token[0] == "y":
            return str(moment.year)[-2 if len(token) <= 2 else 0 :]
        if token[0] in "md" and len(token) > 2:
            name = _MONTHS.split()[moment.month - 1] if token[0] == "m" else _DAYS.split()[moment.weekday()]
            return name[0] if token == "mmmmm" else name[:3] if len(token) == 3 else name
        values = {
            "m": moment.minute if at in minutes else moment.month,
            "d": moment.day,
            "h": (moment.hour % 12 or 12) if has_noon else moment.hour,
            "s": moment.second,
        }
        return str(values[token[0]]).zfill(min(2, len(token)))

    return "".join(itertools.starmap(part, enumerate(lowered)))
