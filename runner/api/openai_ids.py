"""Token ids in a request for embeddings are those of OpenAI's models, as LangChain sends by default. This reads them.

Given to another model as they are, they would stand for other words, and every vector would be wrong in silence.
"""

import hashlib
import logging
from functools import cache

from runner.api.errors import ApiError, refuse
from runner.errors import RunnerError
from runner.sources import resolve_tokenizer
from runner.tokenizing import open_tokenizer
from tokenizer import Tokenizer

# An openly licensed tokenizer whose ordinary tokens are exactly those of OpenAI's cl100k_base.
SOURCE = "ibm-granite/granite-4.0-350m"
_ORDINARY = 100_256
_SAMPLE_DIGEST = "118db219c18f524c"  # of every 97th token, to notice if the repository ever changes its tokenizer
_SPECIAL = {
    100257: "endoftext",
    100258: "fim_prefix",
    100259: "fim_middle",
    100260: "fim_suffix",
    100276: "endofprompt",
}
_EDGE = 3  # a client cuts a long text anywhere, even inside a character, so this many ids at each end prove nothing
_SEND_TEXT = "Send text instead: in LangChain, pass check_embedding_ctx_length=False"
_log = logging.getLogger(__name__)


def text_of(ids: list[int], name: str) -> str:
    """`name` is the list's place in the request."""
    tokenizer = _tokenizer()
    if all(0 <= token < _ORDINARY or token in _SPECIAL for token in ids):
        data = (
            f"<|{_SPECIAL[token]}|>".encode() if token in _SPECIAL else tokenizer.token_bytes(token) for token in ids
        )
        text = b"".join(data).decode(errors="ignore")
        # Another tokenizer's ids spell nonsense, which this one would seldom cut in the same places.
        again = tokenizer.encode_parts([(text, False)])
        if not _SPECIAL.keys().isdisjoint(ids) or _joined(ids[_EDGE:-_EDGE]) in _joined(again):
            return text
    refuse(name, f"has neither OpenAI's token ids (cl100k_base) nor this model's own between its markers. {_SEND_TEXT}")


def _joined(ids: list[int]) -> str:
    return "".join(map(chr, ids))


@cache
def _tokenizer() -> Tokenizer:
    """It is downloaded when ids first arrive."""
    try:
        tokenizer = open_tokenizer(resolve_tokenizer(SOURCE))
    except RunnerError as error:
        problem = str(error)
    else:
        sample = b"\n".join(map(tokenizer.token_bytes, range(0, _ORDINARY, 97)))
        if hashlib.sha256(sample).hexdigest().startswith(_SAMPLE_DIGEST):
            _log.warning("Token ids that lack this model's markers are read as OpenAI's (cl100k_base).")
            return tokenizer
        problem = "Its tokens are no longer OpenAI's."
    message = f"Reading OpenAI's token ids takes the tokenizer of {SOURCE}. {problem} {_SEND_TEXT}."
    raise ApiError(400, message, param="input")
