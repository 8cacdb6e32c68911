"""How many tokens a model can read, without loading its weights."""

from parelm.models.base import MODELS
from parelm.models.hf import HuggingFaceConfig
from parelm.models.io.adapter_folder import adapter_in, base_of
from parelm.models.io.folder import MODEL_FORMAT
from parelm.models.io.hub import pretrained_settings
from parelm.models.io.loading import own_folder


def positions_of(source: str, usual: int) -> int:
    """A model that states no limit has the `usual` context, or the longer one that it was trained with."""
    if (adapter := adapter_in(source)) is not None:
        with base_of(adapter) as base:
            return positions_of(base, usual)
    if (folder := own_folder(source)) is None:
        settings = pretrained_settings(source)
    else:
        with MODEL_FORMAT.reading(folder / "config.json", "Restore it from a copy.") as header:
            config, usual = MODELS.parse_stored(header["model"]), max(usual, header["context"])
        if not isinstance(config, HuggingFaceConfig):
            return getattr(config, "chosen_max_length", None) or usual
        settings = config.config
    settings = settings.get("text_config") or settings
    return int(settings.get("max_position_embeddings") or settings.get("n_positions") or usual)
