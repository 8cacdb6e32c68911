"""`prepare`: tokenizes once, into shards that any number of runs can read."""

from pathlib import Path

from parelm.core.devices import usable_cpus
from parelm.core.errors import UserError
from parelm.core.files import new_output, require_new_or_empty
from parelm.data.stores.prepared import HEADER, PREPARED_FORMAT, Prepared, open_prepared
from parelm.data.stores.tokens import Writing
from parelm.recipes.schema import Recipe
from parelm.runner.corpus import Sources

_MOST_WORKERS = 8  # The tokenizer has threads of its own, so these only keep it fed.


def prepare_shards(recipe: Recipe, out: Path, workers: int | None, shard_bytes: int) -> Prepared:
    require_new_or_empty(out)
    if recipe.data.tasks:
        raise UserError("Prepared shards do not keep tasks apart. Give the tasks' folder to `parelm train`.")
    if recipe.data.replay is not None:
        raise UserError(
            "Prepared shards hold no replay text. Give data.replay to `parelm train`, with the shards."
        )
    sources = Sources(recipe)
    if sources.prepared is not None:
        raise UserError(
            f"{sources.prepared.folder} is prepared already. Give it to `parelm train` as --data."
        )
    writing = Writing(min(_MOST_WORKERS, usable_cpus()) if workers is None else workers, shard_bytes)
    with new_output(out) as draft:
        sources.tokenize(draft, writing)
        PREPARED_FORMAT.write(draft / HEADER, {"splits": list(sources.splits)})
    prepared = open_prepared(out)
    assert prepared is not None
    return prepared
