"""The recipes that ship with parelm. Listing them must not import PyTorch."""

from importlib.resources import files

from parelm.core.errors import UserError, suggest

_FOLDER = files("parelm.recipes") / "builtin"


def builtin_names() -> list[str]:
    return sorted(
        file.name.removesuffix(".yaml") for file in _FOLDER.iterdir() if file.name.endswith(".yaml")
    )


def builtin_text(name: str) -> str:
    if name not in builtin_names():
        raise UserError(
            f"'{name}' is neither a recipe file nor a built-in recipe. {suggest(name, builtin_names())}"
        )
    return (_FOLDER / f"{name}.yaml").read_text(encoding="utf-8")


def builtin_summary(name: str) -> str:
    """Its first line, which is a comment."""
    return builtin_text(name).partition("\n")[0].removeprefix("# ")
