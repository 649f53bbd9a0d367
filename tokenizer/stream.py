"""Decoding ids as they come."""

from collections.abc import Callable, Iterable

from tokenizer.decoders import DecoderStep, StepMaker

Spell = Callable[[int], str | None]  # an id's token, or None if it is skipped


class Decoding:
    """The decoder's steps, at some point of one text."""

    def __init__(self, makers: list[StepMaker]) -> None:
        self._steps: list[DecoderStep] = []
        fused = False
        for make in makers:
            step = make()
            self._steps.append(step.on_fragments() if fused else step)
            fused = fused or step.fuses

    def feed(self, tokens: list[str], last: bool) -> str:
        for step in self._steps:
            tokens = step.feed(tokens, last)
        return "".join(tokens)

    def bytes_of(self, token: str) -> bytes:
        for step in self._steps:
            token = step.rewrite(token)
        return token.encode(errors="surrogateescape")


class StreamDecoder:
    """Gives whole characters only, and the pieces join to what the ids add to the decoded prompt."""

    def __init__(self, makers: list[StepMaker], spell: Spell, prompt_ids: Iterable[int]) -> None:
        self._makers, self._spell = makers, spell
        self._decoding = Decoding(makers)
        prompt = [token for token in map(spell, prompt_ids) if token is not None]
        given = self._decoding.feed(prompt, last=False)
        # The steps may still hold the prompt's end, which is not new text. Half a character is, once it is whole.
        self._old_characters = len(Decoding(makers).feed(prompt, last=True)[len(given) :].rstrip("\ufffd"))

    def push(self, token_id: int) -> str:
        """The text that this id makes certain; often none."""
        token = self._spell(token_id)
        text = "" if token is None else self._decoding.feed([token], last=False)
        return self._new(text) if self._old_characters else text

    def flush(self) -> str:
        """End the text, and give what was held back. Ids pushed after this start another text."""
        text = self._new(self._decoding.feed([], last=True))
        self._decoding, self._old_characters = Decoding(self._makers), 0
        return text

    def _new(self, text: str) -> str:
        old = min(self._old_characters, len(text))
        self._old_characters -= old
        return text[old:]
