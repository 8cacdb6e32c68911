"""The longest text that an encoder reads, without loading its weights."""

import os

from parelm.data.batch import TaskName
from parelm.models.io.hub import json_file
from parelm.models.io.loading import own_folder
from parelm.models.io.positions import positions_of


def longest_text(source: str, task: TaskName, usual: int) -> int:
    """In tokens. A model that states no limit has the `usual` one."""
    positions, folder = positions_of(source, usual), own_folder(source)
    # RoBERTa and its kin count positions from 2, and so state 514 for texts of 512 tokens.
    lengths = [positions - 2 if positions % 8 == 2 else positions]
    source = source if folder is None else os.fspath(folder)
    lengths.append(json_file(source, "tokenizer_config.json").get("model_max_length"))
    if task == "embeddings":
        lengths.append(json_file(source, "sentence_bert_config.json").get("max_seq_length"))
    return int(min(filter(None, lengths)))
