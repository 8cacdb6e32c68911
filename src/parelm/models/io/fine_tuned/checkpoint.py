"""Loads a fine-tuned model as what it is: a classifier, a tagger, a reranker or an embedder."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import tokenizers
import torch
from torch import Tensor

from parelm.core.errors import UserError, warn_once
from parelm.data.batch import TaskName, asking_everywhere, padded
from parelm.data.labeled.scheme import Scheme, scheme_of, under_scheme
from parelm.data.task_spec import head_for, layout_for
from parelm.data.tokenizers.base import Tokenizer
from parelm.data.tokenizers.generation import GENERATION
from parelm.models.families.base import TaskHead
from parelm.models.families.registry import families, family_of
from parelm.models.heads import AnyHead, TaggerConfig
from parelm.models.hf import HuggingFaceModel, auto_class, quiet_transformers, task_of
from parelm.models.io.adapter_folder import own_tokenizer, say_it_is_applied
from parelm.models.io.fine_tuned.sentence_modules import Modules, modules_of
from parelm.models.io.fine_tuned.setfit import SetFitHead, setfit_head
from parelm.models.io.folder import Bundle
from parelm.models.io.hub import from_pretrained, json_file, pretrained_settings
from parelm.models.io.peft_folder import read_adapter
from parelm.models.io.pretrained import check_finite, check_stored_tensors, note_origin, refuse_quantized
from parelm.models.io.pretrained_tokenizer import pretrained_tokenizer
from parelm.models.pooling import ACTIVATIONS, DenseConfig, LayerNormConfig, NormalizeConfig, PoolerLayer
from parelm.models.surgery.adapters import apply_adapter, rows_needed, under_names_of
from parelm.models.task_model import TaskModel, TaskModelConfig

_HEAD_NAME = re.compile(
    r"For((?:Sequence|Token)Classification|QuestionAnswering|MultipleChoice|\w+Classification)"
)
_BODY_NAME = re.compile(r"\w+(?<!Head)Model")
_DECODER_HEAD = TaskHead(output="score")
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
    modules: Modules
    setfit: SetFitHead | None = None
    adapter: str | None = None  # If it is one, its weights are those of a base.


def task_head(settings: Mapping[str, Any], tags: bool = False) -> TaskHead | None:
    """What transformers' class for whole texts, or for `tags`, puts after the body that this config describes."""
    if (family := family_of(settings)) is None:
        return None
    if family.sequence_head is None:
        return None if tags else _DECODER_HEAD
    return None if settings.get("is_decoder") else family.token_head if tags else family.sequence_head


def checkpoint_of(source: str) -> Checkpoint | None:
    """None for a language model, or a bare encoder. A head that is not supported is refused by name."""
    settings, modules = pretrained_settings(source), modules_of(source)
    name = next(iter(settings.get("architectures") or ()), "")
    if modules.head is None and task_head(settings) is _DECODER_HEAD and _BODY_NAME.fullmatch(name):
        warn_once(
            f"{source} is a bare {name}, and is taken for a text generator. If it is an embedder, save it with "
            "sentence-transformers, whose files state its pooling"
        )
    return described_checkpoint(source, settings, modules)


def described_checkpoint(source: str, settings: dict[str, Any], modules: Modules) -> Checkpoint | None:
    # An embedder's config may still name the language model that it was trained from.
    name = "" if modules.head else next(iter(settings.get("architectures") or ()), "")
    if modules.head is None and not _HEAD_NAME.search(name):
        return None
    what = "a sentence-transformers model" if modules.head else f"a {name}"
    if modules.head is None and not name.endswith(("ForSequenceClassification", "ForTokenClassification")):
        raise UserError(f"{source} is {what}, and parelm does not support that head. {_BODY_REMEDY}")
    tags = name.endswith("ForTokenClassification")
    if task_head(settings, tags) is None or settings.get("auto_map"):
        titles = dict.fromkeys(known.title for known in families().values() if known.sequence_head)
        decoders = "" if tags else ", and the decoder families that the manual lists"
        raise UserError(
            f"{source} is {what} of the type {settings['model_type']}. parelm supports that head only on "
            f"transformers' own {', '.join(titles)}{decoders}. Give one of those."
        )
    if modules.head is None:
        return Checkpoint(_task_of(name, settings), settings, modules)
    if (setfit := setfit_head(source)) is None:
        return Checkpoint("embeddings", settings, modules)
    return Checkpoint(setfit.task, settings | {"id2label": dict(enumerate(setfit.labels))}, modules, setfit)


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
    task, settings, modules, _, adapter = checkpoint
    tokenizer = (adapter and own_tokenizer(adapter, source)) or pretrained_tokenizer(source)
    for key in (GENERATION, "chat_template"):  # A decoder's tokenizer still has those of its language model.
        tokenizer.settings.pop(key, None)
    has_decoder_head = modules.head is None and task_head(settings) is _DECODER_HEAD
    if has_decoder_head and settings.get("pad_token_id") in tokenizer.frame[1]:
        raise UserError(
            f"{source} ends each text with its padding token, which transformers then passes over and parelm would "
            "read. Remove that token from the post_processor in its tokenizer.json, which changes no output."
        )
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
    """`source` has the weights, and so is the base of a checkpoint that is an adapter."""
    refuse_quantized(source, checkpoint.settings)
    tokenizer = checkpoint_tokenizer(source, checkpoint)
    network = _load_network(source, checkpoint, tokenizer)
    head, layers, tensors = _head(source, checkpoint, network)
    probe = _Probe(network, tokenizer, checkpoint)
    body, scheme = _body(source, network, tokenizer.vocab_size), probe.scheme
    config = TaskModelConfig(
        body=body.config, head=head, labels=scheme.labels, pooler=layers, token_types=scheme.token_types
    )
    with torch.random.fork_rng(devices=[]):
        model = config.on(body).eval()
    _fill_head(source, model, tensors)
    check_finite(source, model)
    probe.check(source, model)
    return Bundle(model, tokenizer, _longest(source, checkpoint, model))


def _load_network(source: str, checkpoint: Checkpoint, tokenizer: Tokenizer) -> Any:
    transformers, is_bare, options = quiet_transformers(), checkpoint.modules.head is not None, {}
    ending = "ForTokenClassification" if checkpoint.task == "tags" else "ForSequenceClassification"
    if checkpoint.adapter is not None:  # Its head need not be of the size of any that the base has.
        options = {"num_labels": len(checkpoint.settings["id2label"]), "ignore_mismatched_sizes": True}
    with torch.random.fork_rng(devices=[]):
        network, loading = from_pretrained(
            transformers.AutoModel if is_bare else getattr(transformers, f"AutoModel{ending}"),
            source,
            dtype=torch.float32,
            output_loading_info=True,
            **options,
        )
    unused = loading["unexpected_keys"]
    if checkpoint.adapter is not None or task_of(checkpoint.settings) == "causal":
        # The head of the language model that it was made from is expected, and is worth no warning.
        unused = [name for name in unused if re.search(r"\.\d+\.", name)]
    check_stored_tensors(source, network, unused, idle="pooler.")
    missing = {*loading["missing_keys"], *(name for name, *_ in loading["mismatched_keys"])}
    if checkpoint.adapter is not None:
        missing -= _merge(checkpoint.adapter, source, network, tokenizer)
    # BERT's pooler is saved with models that never read it.
    if missing := {name for name in missing if not (is_bare and name.startswith("pooler."))}:
        owner, remedy = source, _BODY_REMEDY
        if checkpoint.adapter is not None:
            owner = f"The adapter {checkpoint.adapter}, like its base,"
            remedy = "Train it with that layer among modules_to_save."
        raise UserError(
            f"{owner} has no weights for {min(missing)}, so its outputs would be random. {remedy}"
        )
    return network.eval()


def _merge(source: str, base: str, network: Any, tokenizer: Tokenizer) -> set[str]:
    """Returns the names of the parameters that the adapter holds whole."""
    adapter = under_names_of(network, read_adapter(source), source)
    rows = rows_needed(adapter, network, tokenizer, pretrained_tokenizer(base), source)
    with torch.random.fork_rng(devices=[]):
        network.resize_token_embeddings(rows, mean_resizing=False)
    apply_adapter(adapter, network, source, merge=True)
    say_it_is_applied(source, base)
    return set(adapter.replaced)


def _head(
    source: str, checkpoint: Checkpoint, network: Any
) -> tuple[AnyHead, list[PoolerLayer], dict[str, Tensor]]:
    """Its config, the layers before it, and the tensors of both."""
    task, settings, modules, setfit, _ = checkpoint
    if modules.head is None:
        described = task_head(settings, task == "tags")
        assert described is not None
        stored = network.state_dict()
        tensors = {ours: stored[theirs] for ours, theirs in head_names(described).items() if theirs in stored}
        tensors.setdefault("head.labels.bias", torch.zeros(len(tensors["head.labels.weight"])))
        return *_described(source, task, described, network), tensors
    if setfit is None:
        return modules.head, modules.layers, modules.tensors
    if modules.head.pooling not in (["mean"], ["first"], ["last"]) or not modules.scheme["pools_prompt"]:
        raise UserError(
            f"{source} is a SetFit classifier, and parelm supports one only if it takes the mean of all tokens, the "
            f"first or the last. {_BODY_REMEDY}"
        )
    return (
        head_for(task).model_validate({"pooling": modules.head.pooling[0]}),
        [*modules.layers, NormalizeConfig()] if setfit.normalizes else modules.layers,
        modules.tensors | {"head.labels.weight": setfit.weight, "head.labels.bias": setfit.bias},
    )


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
    if head is _DECODER_HEAD:
        return head_for(task).model_validate({"pooling": "last"}), layers
    averages = head.pooling_key is not None and getattr(network.config, head.pooling_key) == "mean"
    return head_for(task).model_validate({"pooling": "mean" if averages else "first"}), layers


def _body(source: str, network: Any, vocab_size: int) -> HuggingFaceModel:
    """The body inside the language model of its family, which is how a model folder builds it again."""
    body = network.base_model
    if hasattr(body, "pooler"):
        body.pooler = None
    with torch.device("meta"):
        whole = auto_class(task_of(network.config.to_dict())).from_config(network.config)
    setattr(whole, whole.base_model_prefix, body)
    whole.config = body.config
    note_origin(source, whole)
    return HuggingFaceModel(whole, vocab_size)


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


def _longest(source: str, checkpoint: Checkpoint, model: TaskModel) -> int:
    written = json_file(source, "tokenizer_config.json")
    if checkpoint.adapter is not None:
        written |= json_file(checkpoint.adapter, "tokenizer_config.json")
    stated = checkpoint.modules.max_length or written.get("model_max_length") or written.get("max_len")
    assert model.max_context is not None
    return int(min(stated or model.max_context, model.max_context))


class _Probe:
    """What transformers' own class gives for a padded batch, taken before its head is moved."""

    @torch.no_grad()
    def __init__(self, network: Any, tokenizer: Tokenizer, checkpoint: Checkpoint) -> None:
        self.scheme, self._is_bare = scheme_of(tokenizer), checkpoint.modules.head is not None
        some = torch.arange(4, 12).remainder(min(tokenizer.vocab_size, network.config.vocab_size))
        ordinary = some[some != tokenizer.pad_id].tolist()
        ids, present = padded([ordinary, ordinary[:3]], tokenizer.pad_id)
        self._batch = asking_everywhere(checkpoint.task, ids, present)
        types = {"token_type_ids": self._batch.segments} if self.scheme.token_types else {}
        # A decoder's class finds the last token by this id, which its config often lacks.
        stated, network.config.pad_token_id = network.config.pad_token_id, tokenizer.pad_id
        self._expected = network(input_ids=ids, attention_mask=present, **types)[0]
        network.config.pad_token_id = stated

    @torch.no_grad()
    def check(self, source: str, model: TaskModel) -> None:
        batch = self._batch
        if self._is_bare:
            found = model(batch.inputs, present=batch.present, segments=batch.segments).hidden
        else:
            found = model.logits(batch)["logits"].view_as(self._expected)
        if not torch.allclose(found, self._expected, atol=1e-3, rtol=1e-3):
            raise UserError(
                f"{source} computes something else than the usual head of its family, so results here would be "
                "wrong. Please report this with its config.json."
            )
