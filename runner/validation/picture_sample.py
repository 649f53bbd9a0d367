"""The question about a picture with which `check` tries a model that takes them."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image, ImageDraw

from runner.generation import Session
from runner.images.processor import Processor
from runner.images.tiles import Tile, place
from runner.inspection.model import InspectedModel
from runner.inspection.vocabulary import RunnerPrompt
from runner.validation.agreement import GreedyChoice, greedy

_QUESTION = "Describe the two shapes and their colours."
_TILES = 3  # two side by side and their overview, which is every kind of marker
_ANSWER_TOKENS = 16


@dataclass(frozen=True)
class PictureSample:
    """As ExecuTorch's runner takes it: `texts` has what comes before each of `tiles`, and then the rest."""

    prompt: RunnerPrompt
    texts: list[str]
    tiles: np.ndarray  # the encoder's inputs, [tiles, 3, size, size]
    budget: int
    answer: list[GreedyChoice]  # the desktop's

    @classmethod
    def answered(cls, subject: InspectedModel, session: Session) -> Self:
        processor, picture = Processor.read(subject.program), _two_shapes()
        layout = processor.layout(picture.size, min(_TILES, processor.tiles_within(session.context)))
        pixels, vocabulary = processor.cut(picture, layout), subject.vocabulary
        text = vocabulary.picture_question(_QUESTION, processor.image_token).replace(
            processor.image_token, processor.markers(layout)
        )
        prompt = RunnerPrompt(text, 0, vocabulary.tokenizer.encode_parts([(text, True)]))
        budget = min(_ANSWER_TOKENS, subject.room_after(prompt))
        tiles = place([Tile(each, processor) for each in pixels], prompt.ids, processor.image_id(vocabulary.tokenizer))
        texts = text.split(processor.image_token * processor.tile_tokens)
        inputs = np.concatenate(list(map(processor.normalise, pixels)))
        return cls(prompt, texts, inputs, budget, greedy(subject, session, prompt.ids, budget, tiles))


def _two_shapes() -> Image.Image:
    picture = Image.new("RGB", (800, 400), "white")
    pen = ImageDraw.Draw(picture)
    pen.ellipse((60, 60, 340, 340), "red")
    pen.rectangle((470, 70, 730, 330), "blue")
    return picture
