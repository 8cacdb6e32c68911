"""Prints the table of docs/reference/families.md: what works for each registered family."""

from parelm.models.families.base import Family
from parelm.models.families.registry import families


def removable(family: Family) -> str:
    if not family.can_be_plain:
        return "No"
    heads_stay = family.attention.norms_span_heads or family.attention.shared_bias
    units = "Blocks, channels" if heads_stay else "Blocks, heads, channels"
    return (
        f"{units}, if it has only attention and no experts" if family.experts or family.recurrence else units
    )


def row(family: Family) -> str:
    architectures = family.gguf.architectures if family.gguf else ()
    cells = (
        family.title,
        ", ".join(f"`{name}`" for name in family.model_types),
        ", ".join(f"`{architecture.name}`" for architecture in architectures) or "No",
        "Yes" if family.onnx else "With a head" if family.sequence_head else "No",
        "No" if family.blocks_share_state else "Yes",
        removable(family),
    )
    return f"| {' | '.join(cells)} |"


def table() -> str:
    by_title = {family.title: family for family in families().values()}
    ordered = sorted(
        by_title.values(), key=lambda family: (family.sequence_head is not None, family.title.lower())
    )
    header = [
        "| Family | `model_type` | GGUF, as | ONNX | Refit | Structured pruning |",
        "|---|---|---|---|---|---|",
    ]
    return "\n".join([*header, *map(row, ordered)]) + "\n"


if __name__ == "__main__":
    print(table(), end="")
