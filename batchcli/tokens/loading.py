"""Reads a tokeniser's files, from a folder or the Hugging Face Hub. Only data is read: a model's code never runs."""

import hashlib
import json
import logging
import os
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from batchcli.core.errors import InputError, OptionError
from batchcli.core.messages import flag, missing_extra, quoted, reason
from batchcli.core.record import record

_DEFINITION = "tokenizer.json"
_TEMPLATE = "chat_template.jinja"
_SETTINGS = "tokenizer_config.json"
_SPECIAL_TOKENS = "special_tokens_map.json"
_MODEL = "config.json"
_ROLES = ("bos", "eos", "pad", "unk", "sep", "cls", "mask")
# Where no settings name a token, transformers takes it from its code for that model. These are the names there.
_USUAL_NAMES = {"eos": ("<|endoftext|>", "</s>", "<eos>"), "pad": ("[PAD]", "<pad>")}


@record
class TokenizerFiles:
    """All that decides which ids a text gets. It can be pickled, so a cluster's workers need no files of their own."""

    name: str  # as the user gave it
    definition: str  # the JSON of a tokenizer.json, without its padding and truncation
    sha256: str  # of the tokenizer.json as it is stored
    vocabulary_size: int  # one more than the highest id
    special_ids: Mapping[str, int]  # of every special token, by its text
    unknown_id: int | None  # which the model gives to what it has no token for
    named_tokens: Mapping[str, str]  # under the names that chat templates use, such as eos_token
    chat_template: str | None
    has_token_types: bool | None  # whether the model takes token_type_ids, if its files say

    def id_of(self, role: str) -> int | None:
        """Return the id of the token with a role such as eos or pad, or None if the tokeniser has none."""
        return self.special_ids.get(self.named_tokens.get(f"{role}_token", ""))

    @property
    def settings_sha256(self) -> str:
        """A fingerprint of what the files beside tokenizer.json add to it."""
        settings = [self.special_ids, self.named_tokens, self.chat_template, self.has_token_types]
        return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()


def load_tokenizer_files(name: str) -> TokenizerFiles:
    """Read the tokeniser that --tokenizer names: a tokenizer.json, a folder, or a model on the Hub."""
    require_package("tokenizers")
    path = _find_definition(name)
    try:
        stored = path.read_bytes()
        return _parse_files(name, stored, path.parent)
    except OSError as error:
        raise InputError(f"{flag('--tokenizer')}: can't read {error.filename}: {reason(error)}") from error
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{flag('--tokenizer')}: the files of {name} are damaged, or are not a tokeniser's ({reason(error)})",
            f"it takes a {_DEFINITION}, as save_pretrained writes it",
        ) from error


def require_package(package: str) -> None:
    """Raise an error that says how to install a package of the text extra, if it is missing."""
    if not find_spec(package):
        raise OptionError(missing_extra(flag("--tokenizer"), package, "text"))


def _find_definition(name: str) -> Path:
    """Return the path of the tokenizer.json, after downloading it and its neighbours if need be."""
    if os.path.isfile(name):
        return Path(name)
    is_path = (
        os.path.isabs(name) or name.startswith(".") or name.endswith((".json", "/")) or name.count("/") > 1
    )
    if os.path.isdir(name):
        folder = Path(name)
    elif is_path and "@" not in name:
        raise InputError(f"{flag('--tokenizer')}: there is no file or folder {quoted(name)}")
    else:
        folder = _download(name)
    if not (folder / _DEFINITION).is_file():
        raise InputError(
            f"{flag('--tokenizer')}: {name} has no {_DEFINITION}",
            "AutoTokenizer.from_pretrained(NAME).save_pretrained(DIR) writes one for most models",
        )
    return folder / _DEFINITION


def _download(name: str) -> Path:
    """Return the folder of a model's tokeniser files in the Hub's cache. Without a connection, the cache will do."""
    require_package("huggingface_hub")
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    model, _, revision = name.partition("@")
    file_names = [_DEFINITION, _TEMPLATE, _SETTINGS, _SPECIAL_TOKENS, _MODEL]
    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with disable_progress_bars():
            return Path(snapshot_download(model, revision=revision or None, allow_patterns=file_names))
    except errors.GatedRepoError:
        problem = f"{model} is gated; accept its terms on its page of the Hugging Face Hub, and set HF_TOKEN"
    except errors.RevisionNotFoundError:
        problem = f"{model} has no revision {quoted(revision)}"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = (
            f"{quoted(model)} is no folder, nor a model on the Hugging Face Hub; a private one needs HF_TOKEN"
        )
    except Exception as error:
        # The library passes on the errors of whichever HTTP client it uses.
        problem = (
            f"{name} is not in the cache, and {_describe_hub_failure(error)}; give a folder with its files"
        )
    finally:
        logger.setLevel(level)
    raise InputError(f"{flag('--tokenizer')}: {problem}")


def _describe_hub_failure(error: BaseException) -> str:
    for failure in (error, error.__cause__):
        if status := getattr(getattr(failure, "response", None), "status_code", None):
            return f"the Hugging Face Hub answers {status} for it"
    return "the Hugging Face Hub can't be reached"


def _parse_files(name: str, stored: bytes, folder: Path) -> TokenizerFiles:
    """Combine `stored`, the bytes of a tokenizer.json, with the settings in its folder, as transformers would."""
    definition = json.loads(stored)
    settings = _read_json(folder / _SPECIAL_TOKENS) | _read_json(folder / _SETTINGS)
    model_config = _read_json(folder / _MODEL)
    vocabulary = definition["model"]["vocab"]
    if isinstance(vocabulary, list):
        # A Unigram model lists its tokens, each with a score.
        vocabulary = {token: number for number, (token, _) in enumerate(vocabulary)}
    added_tokens = _list_added_tokens(definition, settings)
    special_ids = {token["content"]: token["id"] for token in added_tokens if token["special"]}
    named_tokens = _name_tokens(settings, model_config, special_ids)
    known_ids = vocabulary | {token["content"]: token["id"] for token in added_tokens}
    for token in named_tokens.values():
        if token not in special_ids and token in known_ids:
            # transformers makes a special token of each token that the settings name.
            special_ids[token] = known_ids[token]
            added_tokens = [other for other in added_tokens if other["content"] != token]
            added_tokens.append(make_added_token(token, known_ids[token]))
    definition |= {"added_tokens": added_tokens, "padding": None, "truncation": None}
    if "dropout" in definition["model"]:
        # BPE dropout would give other ids in each run.
        definition["model"]["dropout"] = None
    return TokenizerFiles(
        name=name,
        definition=json.dumps(definition),
        sha256=hashlib.sha256(stored).hexdigest(),
        vocabulary_size=max(known_ids.values()) + 1,
        special_ids=special_ids,
        unknown_id=definition["model"].get("unk_id", known_ids.get(definition["model"].get("unk_token"))),
        named_tokens=named_tokens,
        chat_template=_read_chat_template(folder, settings),
        has_token_types=_has_token_types(settings, model_config),
    )


def _read_json(path: Path) -> dict[str, Any]:
    """Return the object in a file that a tokeniser may or may not have."""
    return dict(json.loads(path.read_bytes())) if path.is_file() else {}


def make_added_token(content: str, id: int) -> dict[str, Any]:
    """Return the entry of a special token in the `added_tokens` of a tokenizer.json."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": id, "content": content, "special": True, **flags}


def _list_added_tokens(definition: dict[str, Any], settings: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the tokens that are matched before the model runs. The settings may have more than tokenizer.json."""
    by_id = {token["id"]: token for token in definition.get("added_tokens") or ()}
    for id, token in (settings.get("added_tokens_decoder") or {}).items():
        entry = make_added_token(token["content"], int(id))
        by_id.setdefault(int(id), {key: token.get(key, value) for key, value in entry.items()})
    return [by_id[id] for id in sorted(by_id)]


def _name_tokens(
    settings: dict[str, Any], model: dict[str, Any], special_ids: Mapping[str, int]
) -> dict[str, str]:
    """Return the token for each role, from the tokeniser's settings, or the model's, or else by its usual name."""
    named_tokens = {}
    for role in _ROLES:
        token = settings.get(f"{role}_token")
        if isinstance(token, dict):
            token = token["content"]
        if f"{role}_token" not in settings:
            by_model = [text for text, id in special_ids.items() if id == model.get(f"{role}_token_id")]
            by_name = [text for text in _USUAL_NAMES.get(role, ()) if text in special_ids]
            token = next(iter(by_model + by_name), None)
        if token:
            named_tokens[f"{role}_token"] = token
    return named_tokens


def _read_chat_template(folder: Path, settings: dict[str, Any]) -> str | None:
    if (folder / _TEMPLATE).is_file():
        return (folder / _TEMPLATE).read_text(encoding="utf-8")
    template = settings.get("chat_template")
    if isinstance(template, list):
        template = next((entry["template"] for entry in template if entry["name"] == "default"), None)
    return template if isinstance(template, str) else None


def _has_token_types(settings: dict[str, Any], model: dict[str, Any]) -> bool | None:
    """Whether the model takes token_type_ids, or None if the files do not say."""
    if "model_input_names" in settings:
        return "token_type_ids" in settings["model_input_names"]
    if model:
        return bool(model.get("type_vocab_size", 0) > 1)
    return False if "DistilBert" in str(settings.get("tokenizer_class")) else None
