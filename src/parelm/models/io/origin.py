"""Where a pretrained model came from, as its model card tells. That travels in its config, into every export."""

from pathlib import Path
from typing import Any

import yaml

from parelm.core.config import Config
from parelm.core.errors import warn_once
from parelm.models.io.hub import locate, pretrained_file

ORIGIN = "parelm_origin"  # Our own key in a config.


class Origin(Config):
    name: str
    license: str | None = None
    license_name: str | None = None
    license_link: str | None = None
    base_models: list[str]  # Hub names, the nearest first.

    def header(self) -> dict[str, Any]:
        header = self.model_dump(exclude={"name", "base_models"}, exclude_none=True)
        if self.base_models:
            header["base_model"] = self.base_models[0]
        return header

    def model_card(self) -> str:
        header = self.header() | {"library_name": "transformers"}
        return f"---\n{yaml.safe_dump(header)}---\n\nMade from {self.name} with parelm.\n"


def origin_of(source: str) -> Origin:
    place = locate(source)
    card = _front_matter(pretrained_file(source, "README.md"))
    bases = _texts(card.get("base_model"))
    licenses = {
        key: ", ".join(_texts(card.get(key))) or None for key in ("license", "license_name", "license_link")
    }
    if place.is_folder:
        return Origin(name=Path(place.name).resolve().name, base_models=bases, **licenses)
    return Origin(name=place.name.rpartition("/")[2], base_models=[place.name, *bases], **licenses)


def _texts(value: Any) -> list[str]:
    return [str(item) for item in (value if isinstance(value, list) else [value]) if item]


def _front_matter(card: Path | None) -> dict[str, Any]:
    from huggingface_hub import metadata_load

    try:
        return (card and metadata_load(card)) or {}
    except (ValueError, yaml.YAMLError):
        warn_once(f"The header of {card} is not valid YAML, so exports will not name its license")
        return {}
