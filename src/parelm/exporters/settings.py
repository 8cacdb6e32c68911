"""Refuses the settings of a Hugging Face model that a file format cannot honor."""

from collections.abc import Mapping, Sequence
from typing import Any

from parelm.core.errors import UserError


def require_settings(
    config: Mapping[str, Any], supported: Mapping[str, Sequence[Any]], file_format: str
) -> None:
    """A key that the config lacks is no obstacle."""
    for key, values in supported.items():
        if key in config and config[key] not in values:
            raise UserError(f"{file_format} export does not support {key} = {config[key]!r}.")
