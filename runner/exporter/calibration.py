"""Run the fp32 model over a short text, one layer at a time, to see what each matrix is multiplied by."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from runner.errors import ModelError
from runner.exporter.checkpoint import EMBEDDING, Checkpoint
from runner.exporter.layers import Decoder, read_vectors
from runner.exporter.tensors import read_all, row_blocks
from tokenizer import Tokenizer

TEXT = Path(__file__).with_name("calibration.txt")
SEQUENCE = 256  # tokens; a default export runs one sequence, a calibrated one the whole text
MATMUL_BLOCK = 2**21  # weights

OPERATIONS: dict[str, Callable[..., np.ndarray]] = {
    "Add": np.add,
    "Multiply": np.multiply,
    "Square": np.square,
    "Sigmoid": lambda x: 0.5 + 0.5 * np.tanh(0.5 * x),
    "ReciprocalSquareRoot": lambda x: 1 / np.sqrt(x),
}


def sample_tokens(tokenizer: Tokenizer | None, vocab_size: int, whole: bool) -> np.ndarray:
    """[sequences, SEQUENCE] ids. Each sequence opens as a prompt would, with the tokenizer's BOS if it adds one."""
    if tokenizer is None:  # which channels are large depends little on the text
        return np.random.default_rng(0).integers(vocab_size, size=(1, SEQUENCE))
    opening = tokenizer.encode("")[:1]
    text = TEXT.read_text(encoding="utf-8")[: None if whole else 8 * SEQUENCE]
    ids = tokenizer.encode(text, add_special_tokens=False) or [0]
    length = SEQUENCE - len(opening)
    count = max(1, len(ids) // length) if whole else 1
    sequences = [opening + ids[i * length : (i + 1) * length] for i in range(count)]
    return np.minimum(np.array(sequences), vocab_size - 1)


class Calibration(Decoder[np.ndarray]):
    def __init__(self, checkpoint: Checkpoint, tokens: np.ndarray) -> None:
        super().__init__(checkpoint.model)
        self._checkpoint = checkpoint
        self._vectors = read_vectors(checkpoint)
        self._inputs: dict[str, np.ndarray] = {}
        table = checkpoint.weight(EMBEDDING)
        rows = np.concatenate([table.read(token, token + 1) for token in tokens.ravel().tolist()])
        self._x = self.scale_embedding(rows.reshape(*tokens.shape, -1))

    def run_layer(self, index: int) -> dict[str, np.ndarray]:
        """Advance through the next layer. Returns the [tokens, columns] input of each of its matrices."""
        layer, self._inputs = self.model.layers[index], {}
        with np.errstate(all="ignore"):
            q, k, v = self._before_attention_at(index, np.arange(self._x.shape[1]))
            attended = np.stack([self._attend(*sequence, layer.window) for sequence in zip(q, k, v, strict=True)])
            self._x = self.after_attention(self._x, attended, index)
            if not np.isfinite(self.mean_square(self._x)).all():
                raise ModelError(
                    f"{self._checkpoint.config.name}: the activations overflow in layer {index}. "
                    "Use an undamaged checkpoint."
                )
        return self._inputs

    def queries_and_keys(self, index: int, context: int) -> list[np.ndarray]:
        """The next layer's, as [tokens, heads, head_dim], rotated as if the tokens lay anywhere in the context."""
        positions = np.random.default_rng(0).integers(context, size=[self._x.shape[1]])
        with np.errstate(all="ignore"):
            return [np.concatenate(part) for part in self._before_attention_at(index, positions)[:2]]

    def _before_attention_at(self, index: int, positions: np.ndarray) -> list[np.ndarray]:
        rope = self.model.layers[index].rope
        return self.before_attention(self._x, index, rope.tables(positions, self.model.head_dim) if rope else ())

    def head_input(self) -> np.ndarray:
        return self.final_norm(self._x).reshape(-1, self.model.width)

    def _attend(self, q: np.ndarray, k: np.ndarray, v: np.ndarray, window: int | None) -> np.ndarray:
        model, length = self.model, len(q)
        q, k, v = (part.swapaxes(0, 1).reshape(model.kv_heads, -1, length, model.head_dim) for part in (q, k, v))
        scores = q @ k.swapaxes(2, 3) * (model.attention_scale or model.head_dim**-0.5)
        distance = np.subtract.outer(np.arange(length), np.arange(length))
        scores = np.where((distance >= 0) & (distance < (window or length)), scores, -np.inf)
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        attended = weights @ v / weights.sum(axis=-1, keepdims=True)
        return attended.reshape(model.heads, length, model.head_dim).swapaxes(0, 1)

    def op(self, name: str, *inputs: np.ndarray) -> np.ndarray:
        return OPERATIONS[name](*inputs)

    def vector(self, name: str) -> np.ndarray:
        return self._vectors[name]

    def project(self, x: np.ndarray, modules: Sequence[str]) -> list[np.ndarray]:
        rows, results = x.reshape(-1, x.shape[-1]), []
        for module in modules:
            self._inputs[module] = rows
            weight, bias = self._checkpoint.weight(module), self._checkpoint.tensors.get(f"{module}.bias")
            result = np.hstack([rows @ weight.read(*block).T for block in row_blocks(weight, MATMUL_BLOCK)])
            if bias:
                result += read_all(bias)
            results.append(result.reshape(*x.shape[:-1], -1))
        return results

    def mean_square(self, x: np.ndarray) -> np.ndarray:
        return np.square(x).mean(axis=-1, keepdims=True) + self.model.norm_eps

    def reshape(self, x: np.ndarray, axes: int, tail: list[int]) -> np.ndarray:
        return x.reshape(*x.shape[:-axes], *tail)

    def rearrange(self, x: np.ndarray, ranges: list[tuple[int, int]]) -> np.ndarray:
        return np.concatenate([x[..., start:stop] for start, stop in ranges], axis=-1)
