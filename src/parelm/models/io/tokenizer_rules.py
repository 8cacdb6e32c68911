"""Chooses between a tokenizer.json's rules and those of the class that transformers loads it with.

Such a class takes the file's vocabulary and merges, and puts its own normalizer and pre-tokenizer around them.
"""

import json
from typing import Any

import tokenizers

from parelm.core.errors import warn_once
from parelm.core.files import read_json
from parelm.data.tokenizers.base import SOURCE_RULES, Tokenizer
from parelm.data.tokenizers.probes import PROBE_TEXT, shortest_difference, varied_texts
from parelm.models.hf import quiet_transformers
from parelm.models.io.hub import explaining_failures, pretrained_file

_STAGES = ("normalizer", "pre_tokenizer", "decoder")
_MODEL_OPTIONS = ("ignore_merges", "byte_fallback", "unk_token", "fuse_unk")
_CLASS_OPTIONS = ("legacy", "add_prefix_space")


def with_the_right_rules(tokenizer: Tokenizer, loaded: Any, source: str) -> Tokenizer:
    """`tokenizer` has the rules of `loaded`, the object that transformers made."""
    has_own_rules = type(loaded) is not quiet_transformers().PreTrainedTokenizerFast
    is_bpe = isinstance(tokenizer.backend.model, tokenizers.models.BPE)
    path = pretrained_file(source, "tokenizer.json") if has_own_rules and is_bpe else None
    if path is None:
        return tokenizer
    in_file = read_json(path)
    if "merges" not in in_file.get("model", {}):
        return tokenizer
    # The library fills in what an older file leaves out. With no vocabulary that is quick.
    bare: dict[str, Any] = in_file | {
        "added_tokens": [],
        "model": in_file["model"] | {"vocab": {}, "merges": []},
    }
    with explaining_failures(source):
        rules = _rules_of(json.loads(tokenizers.Tokenizer.from_str(json.dumps(bare)).to_str()))
    if rules | {"decoder": None} == _rules_of(tokenizer.definition) | {"decoder": None}:
        return tokenizer
    as_written = tokenizer.with_rules(rules)
    texts = [PROBE_TEXT, *_replaced_by(as_written), *varied_texts(tokenizer)]
    differing = [text for text in texts if tokenizer.encode(text) != as_written.encode(text)]
    name = type(loaded).__name__
    if PROBE_TEXT in differing or _loses_a_rule(tokenizer, as_written):
        example = (
            shortest_difference(differing[0], tokenizer.encode, as_written.encode) if differing else None
        )
        shown = "" if example is None else f", as for {example!a}"
        warn_once(
            f"transformers loads the tokenizer of {source} as a {name}, whose rules are not those of its "
            f"tokenizer.json{shown}. parelm follows tokenizer.json"
        )
        return as_written
    if not differing:
        return tokenizer
    # They agree on usual text. Scores stay comparable with transformers', and an hf export gets both back.
    options = {key: loaded.init_kwargs[key] for key in _CLASS_OPTIONS if key in loaded.init_kwargs}
    kept = {"rules": rules, "settings": options | {"tokenizer_class": name}}
    return Tokenizer(tokenizer.backend, tokenizer.settings | {SOURCE_RULES: kept})


def _rules_of(definition: dict[str, Any]) -> dict[str, Any]:
    model = {key: definition["model"][key] for key in _MODEL_OPTIONS}
    return {stage: definition[stage] for stage in _STAGES} | {"model": model}


def _replaced_by(tokenizer: Tokenizer) -> list[str]:
    return [
        f"a{text}b" for step in tokenizer.steps("normalizer") for text in step.get("pattern", {}).values()
    ]


def _loses_a_rule(tokenizer: Tokenizer, as_written: Tokenizer) -> bool:
    """Normalizers that only write spaces as ▁ do not count, since a class does that in its pre-tokenizer."""
    lost = [step for step in as_written.steps("normalizer") if step not in tokenizer.steps("normalizer")]
    if any("▁" not in (step.get("prepend"), step.get("content")) for step in lost):
        return True
    ignores = [found.definition["model"]["ignore_merges"] for found in (tokenizer, as_written)]
    return ignores == [False, True] and bool(tokenizer.unbuilt_tokens)
