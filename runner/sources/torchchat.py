"""torchchat's short names for models."""

from runner.errors import ModelError
from runner.sources.locations import existing_path

_ALIASES = {
    "meta-llama/Llama-2-7b-hf": "llama2-base llama2-7b",
    "meta-llama/Llama-2-7b-chat-hf": "llama2 llama2-chat llama2-7b-chat",
    "meta-llama/Llama-2-13b-chat-hf": "llama2-13b-chat",
    "meta-llama/Llama-2-70b-chat-hf": "llama2-70b-chat",
    "meta-llama/Meta-Llama-3-8B": "llama3-base",
    "meta-llama/Meta-Llama-3-8B-Instruct": "llama3 llama3-chat llama3-instruct",
    "meta-llama/Meta-Llama-3-70B-Instruct": "llama3-70b",
    "meta-llama/Llama-3.1-8B": "llama3.1-base",
    "meta-llama/Llama-3.1-8B-Instruct": (
        "llama3.1 llama3.1-chat llama3.1-instruct llama3.1-tune llama3.1-chat-tune llama3.1-instruct-tune"
    ),
    "meta-llama/Llama-3.1-70B-Instruct": "llama3.1-70b llama3.1-70b-tune",
    "meta-llama/Llama-3.2-1B": "llama3.2-1b-base",
    "meta-llama/Llama-3.2-1B-Instruct": "llama3.2-1b llama3.2-1b-chat llama3.2-1b-instruct",
    "meta-llama/Llama-3.2-3B": "llama3.2-3b-base",
    "meta-llama/Llama-3.2-3B-Instruct": "llama3.2-3b llama3.2-3b-chat llama3.2-3b-instruct",
    "meta-llama/Llama-Guard-3-1B": "llama3-1b-guard llama3.2-1b-guard",
    "meta-llama/CodeLlama-7b-Python-hf": "codellama codellama-7b",
    "meta-llama/CodeLlama-34b-Python-hf": "codellama-34b",
    "mistralai/Mistral-7B-v0.1": "mistral-7b-v01-base",
    "mistralai/Mistral-7B-Instruct-v0.1": "mistral-7b-v01-instruct",
    "mistralai/Mistral-7B-Instruct-v0.2": "mistral mistral-7b mistral-7b-instruct",
    "ibm-granite/granite-3b-code-instruct-128k": "granite-code granite-code-3b",
    "ibm-granite/granite-8b-code-instruct-128k": "granite-code-8b",
    "ibm-granite/granite-3.0-2b-instruct": "granite3-2b",
    "openlm-research/open_llama_7b": "open-llama open-llama-7b",
    # The exporter says why it cannot take these; with a ready .pte, the name still finds the tokenizer.
    "meta-llama/Llama-3.2-11B-Vision": "llama3.2-11b-base llama-3.2-11b-vision-base",
    "meta-llama/Llama-3.2-11B-Vision-Instruct": "llama3.2-11b llama-3.2-11b-vision llama-3.2-mm",
}
_REPOSITORIES = {alias: repo for repo, aliases in _ALIASES.items() for alias in aliases.split()}
_PICKLED = ("stories15m", "stories42m", "stories110m")


def full_name(name: str) -> str:
    """The Hub name for a short one, in any case. Paths and Hub names pass through."""
    if "/" in name or name.endswith(".pte") or existing_path(name):
        return name
    if name.lower() in _REPOSITORIES:
        return _REPOSITORIES[name.lower()]
    if name.lower() in _PICKLED:
        raise ModelError(f"{name} is published only as a pickle. Give its .pte with --pte-path and --tokenizer-path.")
    from difflib import get_close_matches

    similar = get_close_matches(name.lower(), _REPOSITORIES) or ["llama3.2-1b", "llama3.2-1b-base"]
    raise ModelError(f"{name!r} is not a path, an org/name or a torchchat name. Try {' or '.join(similar)}.")
