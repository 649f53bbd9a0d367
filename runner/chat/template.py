"""Finds a model's chat template wherever Hugging Face keeps it, and renders it as `transformers` does."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from runner.chat.sandbox import sandbox
from runner.errors import InputError, ModelError
from runner.files import read_object, read_text

_MAX_TEMPLATE_BYTES = 1 << 20
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt")


@dataclass(frozen=True)
class ChatTemplate:
    path: Path
    sources: dict[str, str]  # by name: "default", and for some models "tool_use"
    special_tokens: dict[str, Any]  # bos_token, eos_token and the like, which templates read as variables

    def source(self, with_tools: bool = False) -> str:
        name = "tool_use" if with_tools and "tool_use" in self.sources else "default"
        if name not in self.sources:
            raise ModelError(
                f"{self.path} has the chat templates {', '.join(self.sources)} but no default. "
                "Give one with --chat-template."
            )
        return self.sources[name]

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        arguments: Mapping[str, Any] | None = None,
    ) -> str:
        """The text of `apply_chat_template(messages, tools=tools, tokenize=False, **arguments)`."""
        arguments = arguments or {}
        for name in _OWN_VARIABLES:
            if name in arguments:
                raise InputError(f"chat_template_kwargs cannot set {name!r}. Leave it out.")
        variables = {
            "documents": None,
            **self.special_tokens,
            **arguments,
            "messages": [_as_templates_expect(message) for message in messages],
            "tools": tools,
            "add_generation_prompt": add_generation_prompt,
        }
        return sandbox.render(self.source(tools is not None), variables, f"in {self.path.name}")


def load_template(folder: Path | str, override: str | PathLike[str] | None = None) -> ChatTemplate | None:
    """The template in the file `override`, else that of the model in `folder`, else None."""
    folder = Path(folder)
    config = read_object(folder / "tokenizer_config.json", missing_ok=True)
    path, sources = _from_file(Path(override)) if override else _from_folder(folder, config)
    if not sources:
        return None
    sandbox.start()
    if "added_tokens_decoder" not in config:  # the older layout, in which this file has the last word
        config |= read_object(folder / "special_tokens_map.json", missing_ok=True)
    return ChatTemplate(path, sources, _special_tokens(config))


def _as_templates_expect(message: Mapping[str, Any]) -> dict[str, Any]:
    """Templates test for a missing key rather than for None, and know reasoning under two names."""
    present = {key: value for key, value in message.items() if value is not None}
    for key in _REASONING_KEYS:
        if key in present:
            return {"thinking": present[key], **present, "reasoning_content": present[key]}
    return present


def _from_folder(folder: Path, config: dict[str, Any]) -> tuple[Path, dict[str, str]]:
    main = folder / "chat_template.jinja"
    files = {file.stem: file for file in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if main.is_file():
        files["default"] = main
    if files:
        return main, {name: _read_jinja(file) for name, file in files.items()}
    path = folder / "tokenizer_config.json"
    if not config.get("chat_template"):
        path = folder / "chat_template.json"  # where multimodal checkpoints kept it
        config = read_object(path, missing_ok=True)
    return path, _from_config(path, config)


def _from_file(path: Path) -> tuple[Path, dict[str, str]]:
    if not path.exists():
        raise ModelError(f"The chat template {path} does not exist. Give the path of a Jinja file.")
    sources = _from_config(path, read_object(path)) if path.suffix == ".json" else {"default": _read_jinja(path)}
    if not sources:
        raise ModelError(f'{path} has no "chat_template". Give a Jinja file, or a JSON file with that key.')
    return path, sources


def _from_config(path: Path, config: dict[str, Any]) -> dict[str, str]:
    found = config.get("chat_template") or {}
    if isinstance(found, str):
        return {"default": _checked(path, found)}
    if isinstance(found, list) and all(isinstance(entry, dict) for entry in found):
        found = {str(entry.get("name")): entry.get("template") for entry in found}
    if isinstance(found, dict) and all(isinstance(source, str) for source in found.values()):
        return found
    raise ModelError(
        f'"chat_template" in {path} is neither text nor a list of named templates. Give one with --chat-template.'
    )


def _special_tokens(config: dict[str, Any]) -> dict[str, Any]:
    named = {key: value for key, value in config.items() if key.endswith("_token")}
    if isinstance(config.get("extra_special_tokens"), dict):
        named |= config["extra_special_tokens"]
    spelt = {key: value.get("content") if isinstance(value, dict) else value for key, value in named.items()}
    return {key: value for key, value in spelt.items() if isinstance(value, str)}


def _read_jinja(path: Path) -> str:
    return _checked(path, read_text(path, _MAX_TEMPLATE_BYTES, ModelError))  # Jinja itself reads CRLF as LF


def _checked(path: Path, source: str) -> str:
    if "messages" not in source:  # an empty file, a Git LFS pointer, an error page: the prompt would be ignored
        raise ModelError(
            f"What {path} holds is not a chat template: it never reads `messages`. Give one with --chat-template."
        )
    return source
