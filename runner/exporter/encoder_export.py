"""Writes an encoder: a text encoder as a file of its own, or a vision encoder into a decoder's."""

from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any, BinaryIO

from runner.exporter.network.encoder import TextEncoder
from runner.exporter.network.network import Network
from runner.exporter.network.parameters import Embedding, Linear
from runner.exporter.progress import ReportProgress, counter
from runner.exporter.quantizing.encoder_smoothing import StoredEncoder, condition_encoder
from runner.exporter.quantizing.smoothing import Conditioning
from runner.exporter.reading.checkpoint import StoredModel
from runner.exporter.recording.encoder_methods import record_encoder
from runner.exporter.recording.graph import Recorder, finish_program
from runner.exporter.writing.constants import Constants
from runner.exporter.writing.container import PteWriter
from runner.exporter.writing.matrices import Matrix, MatrixWriter, conversion_pool
from runner.exporter.writing.weights import Weights
from runner.program.format import ENCODER_METADATA
from tokenizer import Tokenizer


def write_text_encoder(
    stored: StoredModel[TextEncoder],
    file: BinaryIO,
    quant: str,
    tokenizer: Tokenizer | None,
    metadata: dict[str, Any],
    progress: ReportProgress | None = None,
) -> None:
    """`quant` is q8 or fp32. Each entry of `metadata` becomes a method that returns it."""
    model = stored.model
    advance = counter(progress, sum(matrix.rows * matrix.columns for matrix in model.matrices))
    metadata = metadata | {
        ENCODER_METADATA: [model.width, model.longest, model.vocab_size],
        "get_max_seq_len": model.longest,
        "get_vocab_size": model.vocab_size,
    }
    with conversion_pool() as pool:
        container = PteWriter(file, program_bytes(model) + 512 * len(metadata) + len(repr(metadata).encode()))
        writer = EncoderWriter(stored, quant, container, pool, advance)
        writer.write_matrices(tokenizer)
        constants = Constants(container)
        finish_program(container, writer.record(constants), constants, metadata)


def program_bytes(model: Network) -> int:
    """Room for an encoder's methods in the program."""
    return 16384 + 512 * len(model.parameters)


class EncoderWriter:
    """Call `write_matrices` before the file's constant segment opens, and `record` while it is open."""

    def __init__(
        self,
        stored: StoredEncoder,
        quant: str,
        container: PteWriter,
        pool: Executor,
        advance: Callable[[int], None],
    ) -> None:
        self._stored, self._quant, self._container = stored, quant, container
        self._writer = MatrixWriter(stored, container, pool, advance)
        self._vectors = stored.vectors()
        self._matrices: dict[str, Matrix] = {}

    def write_matrices(self, tokenizer: Tokenizer | None = None) -> None:
        conditionings, divisors = ({}, {}) if self._quant == "fp32" else condition_encoder(self._stored, tokenizer)
        for vector, divisor in divisors.items():
            self._vectors[vector] /= divisor
        for matrix in self._stored.model.matrices:
            if isinstance(matrix, Linear):
                self._write(matrix, conditionings.get(matrix, Conditioning()))

    def record(self, constants: Constants) -> list[Recorder]:
        model = self._stored.model
        if isinstance(model, TextEncoder):
            self._write(model.words, Conditioning())
        return record_encoder(model, Weights(self._matrices, self._vectors, {}, constants), self._container)

    def _write(self, matrix: Linear | Embedding, conditioning: Conditioning) -> None:
        self._matrices[matrix.name] = self._writer.write(matrix, self._quant, conditioning)
