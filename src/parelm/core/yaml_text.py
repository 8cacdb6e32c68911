"""Reads YAML safely, as people write it."""

import re
from collections.abc import Iterable
from typing import Any

import yaml

from parelm.core.errors import UserError

_MOST_CHARACTERS = 1 << 20  # A Distiller schedule that names every tensor has some 10,000.
_MOST_VALUES = 100_000  # Once aliases are written out.
_MOST_DEPTH = 50


class _Loader(yaml.SafeLoader):
    def construct_document(self, node: yaml.Node) -> Any:
        """A few lines of aliases can stand for billions of values, or hold themselves."""
        waiting, count = [(node, 1)], 0
        while waiting:
            (current, depth), count = waiting.pop(), count + 1
            if count + len(waiting) > _MOST_VALUES or depth > _MOST_DEPTH:
                problem = f"with its aliases it has over {_MOST_VALUES:,} values or {_MOST_DEPTH} levels"
                raise yaml.YAMLError(problem)
            if isinstance(current, yaml.MappingNode):
                _refuse_repeated_keys(current)
            if not isinstance(current, yaml.ScalarNode):
                pairs = current.value if isinstance(current, yaml.MappingNode) else [current.value]
                waiting += [(child, depth + 1) for pair in pairs for child in pair]
        return super().construct_document(node)


def _refuse_repeated_keys(node: yaml.MappingNode) -> None:
    """PyYAML would keep the last of two without a word."""
    seen = set()
    for key, _ in node.value:
        if isinstance(key, yaml.ScalarNode) and key.value != "<<":
            if key.value in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"'{key.value}' is given twice", problem_mark=key.start_mark
                )
            seen.add(key.value)


def _construct_integer(loader: _Loader, node: yaml.ScalarNode) -> int | str:
    """YAML 1.1 reads 2:4 as a number in base 60, and 010 as 8."""
    if node.value.isdecimal():
        return int(node.value)
    return node.value if ":" in node.value else loader.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _construct_integer)
# It also reads 1e-3 as text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+0123456789.")
)


def parse_yaml(blocks: str | Iterable[str], source: str) -> Any:
    text = ""
    for block in [blocks] if isinstance(blocks, str) else blocks:
        if len(text := text + block) > _MOST_CHARACTERS:
            raise UserError(f"{source} is over 1 MiB long, which no recipe or schedule is. Check the path.")
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(
            f"{source}{line} is not valid YAML: {error.problem}. Check its indentation and brackets, "
            "and quote values that start with * or hold a colon."
        ) from None
    except RecursionError:
        raise UserError(f"{source} is nested over {_MOST_DEPTH} levels deep. Correct it.") from None
    except (yaml.YAMLError, ValueError, TypeError, LookupError, AttributeError) as error:
        # The last from wrong tags.
        raise UserError(f"{source} is not valid YAML: {error}. Correct it.") from None
