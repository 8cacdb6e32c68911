"""Starts a new model from weights that exist: another model's, a state dict, or MEAD's archive."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import BeforeValidator, Field, field_validator
from safetensors.torch import load_file
from torch import Tensor, nn

from parelm.core.clock import Span
from parelm.core.config import Config
from parelm.core.errors import UserError
from parelm.models.io.mead import read_npz

_FILE_SUFFIXES = (".pth", ".pt", ".bin", ".safetensors", ".npz")
_COUNTED_NAME = re.compile(r"checkpoint-(?:(gen|discrim)-)?(step|epoch)-(\d+)\.(?:pth|npz)")


class InitConfig(Config):
    source: str
    """A stage, folder or hub model. Or a `.pth`, `.pt`, `.bin`, `.safetensors` or MEAD `.npz` file, or a folder of
    MEAD's checkpoints, for which set `data.tokenizer` too."""
    into: str = ""
    """The part of the model to fill, such as `encoder`. By default, all of it."""
    rename: dict[str, str] = Field(default_factory=dict)
    """Regular expressions and their replacements, applied in order to each tensor's name. An empty name drops
    it."""
    partial: bool = False
    """Whether tensors may be missing or left over."""
    at: Literal["name"] | Span | None = None
    """How much of the stage counts as done. `name` reads that from MEAD's file name. The optimizer starts
    afresh."""

    @field_validator("rename")
    @classmethod
    def _check_expressions(cls, rename: dict[str, str]) -> dict[str, str]:
        for pattern, replacement in rename.items():
            try:
                re.sub(pattern, replacement, "")
            except re.error as error:
                raise ValueError(
                    f"'{pattern}' to '{replacement}' is no valid substitution: {error}"
                ) from None
        return rename

    @property
    def file(self) -> Path | None:
        """None if the source is a model. Of a folder of MEAD's checkpoints, the one with the highest count."""
        path = Path(self.source).expanduser()
        if path.suffix.lower() in _FILE_SUFFIXES and not path.is_dir():
            if not path.is_file():
                raise UserError(f"No file at {path}. Check init.source.")
            return path
        found = [
            match
            for file in sorted(path.glob("checkpoint-*"))
            if (match := _COUNTED_NAME.fullmatch(file.name))
        ]
        if len({match.group(1, 2) for match in found}) > 1:
            raise UserError(f"{path} holds checkpoints of several kinds. Name one file in init.source.")
        return path / max(found, key=lambda match: int(match[3]))[0] if found else None

    @property
    def done(self) -> Span:
        if self.at != "name":
            return self.at or 0
        if (match := _COUNTED_NAME.fullmatch((self.file or Path()).name)) is None:
            raise UserError(f"The name of {self.source} has no step or epoch count. Give one as init.at.")
        # MEAD names a step's file one too high.
        return max(0, int(match[3]) - 1) if match[2] == "step" else f"{match[3]} epochs"

    def apply(self, model: nn.Module, donor: nn.Module | None) -> None:
        """`donor` is the model that `source` names, unless that is a file."""
        try:
            target = model.get_submodule(self.into)
        except AttributeError:
            raise UserError(f"init.into is '{self.into}', and the model has no such part. Drop it.") from None
        load_named(target, self._tensors(target, donor), self.source, self.partial)

    def _tensors(self, target: nn.Module, donor: nn.Module | None) -> dict[str, Tensor]:
        file = self.file
        if file is None:
            assert donor is not None
            tensors = dict(donor.state_dict())
        else:
            tensors = read_npz(file, target) if file.suffix.lower() == ".npz" else _read_state_dict(file)
        renamed: dict[str, Tensor] = {}
        for name, values in tensors.items():
            for pattern, replacement in self.rename.items():
                name = re.sub(pattern, replacement, name)
            if name in renamed:
                raise UserError(f"init.rename gives two tensors the name {name}. Make its patterns narrower.")
            if name:
                renamed[name] = values.float()
        return renamed


@torch.no_grad()
def load_named(target: nn.Module, given: dict[str, Tensor], source: str, partial: bool = False) -> None:
    """A tied tensor may be given under any of its names."""
    slots, filled = target.state_dict(keep_vars=True), dict[Tensor, str]()
    for name in sorted(given.keys() & slots.keys()):
        slot, values = slots[name], given[name]
        if slot.shape != values.shape:
            raise UserError(
                f"{source} has {name} of shape {list(values.shape)}, and the model needs "
                f"{list(slot.shape)}. Give the model the sizes and tokenizer that it was trained with."
            )
        if slot in filled and not torch.equal(values, given[filled[slot]]):
            raise UserError(
                f"The model ties {name} to {filled[slot]}, and they differ in {source}. Set tie: false, "
                "or an ELECTRA's share_embeddings: false."
            )
        filled[slot] = name
        slot.copy_(values)
    missing = [name for name, slot in slots.items() if slot not in filled]
    used = [given[name] for name in filled.values()]
    spare = [
        name for name in given if name not in slots and not any(given[name].equal(tensor) for tensor in used)
    ]
    if not filled or ((missing or spare) and not partial):
        raise UserError(
            f"{source} does not fit the model. Missing: {_some(missing)}. Left over: {_some(spare)}. "
            "Match the model's settings, map names with init.rename, or set init.partial: true."
        )


def _some(names: list[str]) -> str:
    if len(names) > 3:
        return f"{', '.join(names[:3])} and {len(names) - 3} more"
    return ", ".join(names) or "nothing"


def _read_state_dict(path: Path) -> dict[str, Tensor]:
    try:
        is_safetensors = path.suffix.lower() == ".safetensors"
        content: Any = load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # A damaged file can raise nearly anything.
        raise UserError(
            f"Cannot read {path} as weights alone ({type(error).__name__}); objects in it are never loaded. "
            "Write it with torch.save(model.state_dict(), path)."
        ) from None
    for key in ("state_dict", "model"):
        if isinstance(content, dict) and isinstance(content.get(key), dict):
            content = content[key]
    if not isinstance(content, dict) or not all(isinstance(value, Tensor) for value in content.values()):
        raise UserError(f"{path} holds no state dict. Write it with torch.save(model.state_dict(), path).")
    return {str(name).removeprefix("module."): tensor for name, tensor in content.items()}  # DDP's wrapper.


Init = Annotated[
    InitConfig, BeforeValidator(lambda value: {"source": value} if isinstance(value, str) else value)
]
