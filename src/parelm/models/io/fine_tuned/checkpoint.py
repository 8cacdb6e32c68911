"""Loads a fine-tuned encoder as what it is: a classifier, a tagger, a reranker or an embedder."""

import re
from typing import Any, NamedTuple

import tokenizers
import torch
from torch import Tensor

from parelm.core.errors import UserError
from parelm.data.batch import TaskName, asking_everywhere, padded
from parelm.data.labeled.scheme import Scheme, scheme_of, under_scheme
from parelm.data.task_spec import head_for, layout_for
from parelm.data.tokenizers.base import Tokenizer
from parelm.models.families.base import Family, TaskHead
from parelm.models.families.registry import families, family_of
from parelm.models.heads import (
    AnyHead,
    TaggerConfig,
)
from parelm.models.hf import HuggingFaceModel, auto_class, quiet_transformers
from parelm.models.io.fine_tuned.sentence_modules import Modules, modules_of
from parelm.models.io.folder import Bundle
from parelm.models.io.hub import from_pretrained, json_file, pretrained_settings
from parelm.models.io.pretrained import check_finite, check_stored_tensors, note_origin, refuse_quantized
from parelm.models.io.pretrained_tokenizer import pretrained_tokenizer
from parelm.models.pooling import ACTIVATIONS, DenseConfig, LayerNormConfig, PoolerLayer
from parelm.models.task_model import Embedder, TaskModel, TaskModelConfig

_HEAD_NAME = re.compile(
    r"For((?:Sequence|Token)Classification|QuestionAnswering|MultipleChoice|\w+Classification)"
)
_LANGUAGE_HEADS = ("CausalLM", "LMHeadModel", "ConditionalGeneration")
_BY_PROBLEM: dict[str | None, TaskName] = {
    "regression": "numbers",
    "multi_label_classification": "label_sets",
}
_BODY_REMEDY = (
    "To use its encoder under a new head, give it to a recipe, as in: parelm train classify --model MODEL"
)


class Checkpoint(NamedTuple):
    task: TaskName
    settings: dict[str, Any]  # Its config.json.
    family: Family
    modules: Modules


def checkpoint_of(source: str) -> Checkpoint | None:
    """None for a language model, or a bare encoder. A head that is not supported is refused by name."""
    settings = pretrained_settings(source)
    name = next(iter(settings.get("architectures") or ()), "")
    if name.endswith(_LANGUAGE_HEADS):
        return None
    head, modules = _HEAD_NAME.search(name), modules_of(source)
    if head is None and modules.head is None:
        return None
    what = "a sentence-transformers model" if modules.head else f"a {name}"
    if modules.head is None and not name.endswith(("ForSequenceClassification", "ForTokenClassification")):
        raise UserError(f"{source} is {what}, and parelm does not support that head. {_BODY_REMEDY}")
    family = family_of(settings)
    if (
        family is None
        or family.sequence_head is None
        or settings.get("is_decoder")
        or settings.get("auto_map")
    ):
        titles = dict.fromkeys(known.title for known in families().values() if known.sequence_head)
        raise UserError(
            f"{source} is {what} of the type {settings['model_type']}. parelm supports that head only on "
            f"transformers' own {', '.join(titles)}. Give one of those."
        )
    return Checkpoint("embeddings" if modules.head else _task_of(name, settings), settings, family, modules)


def _task_of(name: str, settings: dict[str, Any]) -> TaskName:
    """Cross-encoders, old and new, have one output and mostly state no problem."""
    if name.endswith("ForTokenClassification"):
        return "tags"
    problem = settings.get("problem_type")
    if len(settings["id2label"]) == 1 and (problem not in _BY_PROBLEM or _stated_activation(settings)):
        return "rankings"
    return _BY_PROBLEM.get(problem, "classes")


def _stated_activation(settings: dict[str, Any]) -> str | None:
    newer = (settings.get("sentence_transformers") or {}).get("activation_fn")
    return newer or settings.get("sbert_ce_default_activation_function")


def checkpoint_tokenizer(source: str, checkpoint: Checkpoint) -> Tokenizer:
    """With the scheme by which the checkpoint reads texts and names its outputs."""
    task, settings, _, modules = checkpoint
    tokenizer = pretrained_tokenizer(source)
    if modules.lowercases and not tokenizer.lowercases:
        steps = [tokenizers.normalizers.Lowercase(), tokenizer.backend.normalizer]
        tokenizer.backend.normalizer = tokenizers.normalizers.Sequence([step for step in steps if step])
    names = sorted((int(index), str(name)) for index, name in settings["id2label"].items())
    labels = [] if layout_for(task).retrieves else [name for _, name in names]
    if len(set(labels)) < len(labels):
        raise UserError(f"Two outputs of {source} have one name. Rename one under id2label in config.json.")
    activation = (modules.activation or _stated_activation(settings) or "Sigmoid").rpartition(".")[2]
    if task == "rankings" and activation not in ("Sigmoid", "Identity"):
        raise UserError(
            f"{source} passes its score through {activation}. Name Sigmoid or Identity in its config."
        )
    inputs = from_pretrained(quiet_transformers().AutoTokenizer, source).model_input_names
    scheme = Scheme(
        layout=task,
        labels=labels,
        from_checkpoint=True,
        token_types="token_type_ids" in inputs and settings.get("type_vocab_size", 0) > 1,
        activation="linear" if activation == "Identity" else "sigmoid",
        **modules.scheme,
    )
    return under_scheme(tokenizer, scheme)


def load_checkpoint(source: str, checkpoint: Checkpoint) -> Bundle:
    task, settings, family, modules = checkpoint
    refuse_quantized(source, settings)
    tokenizer = checkpoint_tokenizer(source, checkpoint)
    network = _load_network(source, checkpoint)
    head: AnyHead
    if modules.head is not None:
        head, layers, tensors = modules.head, modules.layers, modules.tensors
    else:
        described = family.token_head if task == "tags" else family.sequence_head
        assert described is not None
        head, layers = _described(source, task, described, network)
        stored = network.state_dict()
        tensors = {ours: stored[theirs] for ours, theirs in head_names(described).items() if theirs in stored}
    probe = _Probe(network, tokenizer, task)
    body, scheme = _body(source, network, tokenizer.vocab_size), probe.scheme
    config = TaskModelConfig(
        body=body.config, head=head, labels=scheme.labels, pooler=layers, token_types=scheme.token_types
    )
    with torch.random.fork_rng(devices=[]):
        model = config.on(body).eval()
    _fill_head(source, model, tensors)
    check_finite(source, model)
    probe.check(source, model)
    return Bundle(model, tokenizer, _longest(source, modules, model))


def _load_network(source: str, checkpoint: Checkpoint) -> Any:
    names = {"embeddings": "AutoModel", "tags": "AutoModelForTokenClassification"}
    loader = getattr(quiet_transformers(), names.get(checkpoint.task, "AutoModelForSequenceClassification"))
    with torch.random.fork_rng(devices=[]):
        network, loading = from_pretrained(loader, source, dtype=torch.float32, output_loading_info=True)
    # BERT's pooler is saved with models that never read it.
    is_idle = checkpoint.task == "embeddings"
    if missing := [name for name in loading["missing_keys"] if not (is_idle and name.startswith("pooler."))]:
        raise UserError(
            f"{source} has no weights for {min(missing)}, so its outputs would be random. {_BODY_REMEDY}"
        )
    check_stored_tensors(source, network, loading["unexpected_keys"], idle="pooler.")
    return network.eval()


def head_names(head: TaskHead) -> dict[str, str]:
    """transformers' name for each parameter that may follow the body of a task model."""
    layers = {"pooler.0.linear": head.dense, "pooler.1": head.norm, "head.labels": head.output}
    return {
        f"{ours}.{part}": f"{theirs}.{part}"
        for ours, theirs in layers.items()
        for part in ("weight", "bias")
        if theirs is not None
    }


def _described(
    source: str, task: TaskName, head: TaskHead, network: Any
) -> tuple[AnyHead, list[PoolerLayer]]:
    layers: list[PoolerLayer] = []
    if head.dense is not None:
        dense, activation = network.get_submodule(head.dense), head.activation
        activation = activation or getattr(network.config, head.activation_key or "")
        if activation not in ACTIVATIONS:
            raise UserError(
                f"The head of {source} has the activation {activation}, which parelm does not support."
            )
        layers.append(
            DenseConfig(width=dense.out_features, bias=dense.bias is not None, activation=activation)
        )
    if head.norm is not None:
        norm = network.get_submodule(head.norm)
        layers.append(LayerNormConfig(eps=norm.eps, bias=norm.bias is not None))
    if task == "tags":
        return TaggerConfig(), layers
    averages = head.pooling_key is not None and getattr(network.config, head.pooling_key) == "mean"
    return head_for(task).model_validate({"pooling": "mean" if averages else "first"}), layers


def _body(source: str, network: Any, vocab_size: int) -> HuggingFaceModel:
    """The encoder inside the masked model of its family, which is how a model folder builds it again."""
    encoder = network.base_model
    if hasattr(encoder, "pooler"):
        encoder.pooler = None
    with torch.device("meta"):
        masked = auto_class("masked").from_config(network.config)
    setattr(masked, masked.base_model_prefix, encoder)
    masked.config = encoder.config
    note_origin(source, masked)
    return HuggingFaceModel(masked, vocab_size)


def _fill_head(source: str, model: TaskModel, tensors: dict[str, Tensor]) -> None:
    try:
        missing, unused = model.load_state_dict(tensors, strict=False)
    except RuntimeError as error:
        raise UserError(
            f"The layers of {source} do not fit each other: {error} Save the model again."
        ) from None
    if unplaced := [*unused, *(name for name in missing if not name.startswith("body."))]:
        raise UserError(
            f"The weights of {source} do not match its config at {unplaced[0]}. Save the model again."
        )


def _longest(source: str, modules: Modules, model: TaskModel) -> int:
    written = json_file(source, "tokenizer_config.json")
    stated = modules.max_length or written.get("model_max_length") or written.get("max_len")
    assert model.max_context is not None
    return int(min(stated or model.max_context, model.max_context))


class _Probe:
    """What transformers' own class gives for a padded batch, taken before its head is moved."""

    @torch.no_grad()
    def __init__(self, network: Any, tokenizer: Tokenizer, task: TaskName) -> None:
        self.scheme = scheme_of(tokenizer)
        ordinary = (
            torch.arange(4, 12).remainder(min(tokenizer.vocab_size, network.config.vocab_size)).tolist()
        )
        ids, present = padded([ordinary, ordinary[:3]], tokenizer.pad_id)
        self._batch = asking_everywhere(task, ids, present)
        types = {"token_type_ids": self._batch.segments} if self.scheme.token_types else {}
        self._expected = network(input_ids=ids, attention_mask=present, **types)[0]

    @torch.no_grad()
    def check(self, source: str, model: TaskModel) -> None:
        batch = self._batch
        if isinstance(model, Embedder):
            found = model(batch.inputs, present=batch.present, segments=batch.segments).hidden
        else:
            found = model.logits(batch)["logits"].view_as(self._expected)
        if not torch.allclose(found, self._expected, atol=1e-3, rtol=1e-3):
            raise UserError(
                f"{source} computes something else than the usual head of its family, so results here would be "
                "wrong. Please report this with its config.json."
            )
