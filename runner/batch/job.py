"""Runs lines side by side on the scheduler, and gives their results in the order of the lines."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator

from runner.api import ApiError, Exchange, ServedModel, as_api_error
from runner.api.bodies import Json
from runner.batch.lines import InputLine, exchange_of
from runner.generation import Piece
from runner.generation.interleaving import interleave

_CUT_SHORT = "The reply reached its limit of tokens before it was whole, so it does not fit its constraint. Allow more."
_CODES = {500: "server_error", 404: "invalid_url", 413: "line_too_large"}


class _PendingLine:
    """A line on its way to a result."""

    def __init__(self, line: InputLine) -> None:
        self.line = line
        self.custom_id = line.custom_id({})
        self.exchange: Exchange | None = None
        self.error: ApiError | None = None
        self.unfinished = 1  # streams, and one more until all of them have been opened

    def streams(self, model: ServedModel, raw: bool) -> Iterator[Iterator[None]]:
        """One for each choice. Reading them does the work. A fault anywhere becomes the line's error."""
        try:
            fields = self.line.read()
            self.custom_id = self.line.custom_id(fields)
            self.exchange = exchange_of(fields, model, raw)
            for choice, pieces in enumerate(self.exchange.open(lambda: self.error is not None)):
                self.unfinished += 1
                yield self._follow(self.exchange, choice, pieces)
        except Exception as error:
            self.error = as_api_error(error)
        self.unfinished -= 1
        if self.exchange is None or self.error:
            yield iter([None])  # so that a long run of bad lines is written as it is read

    def _follow(self, exchange: Exchange, choice: int, pieces: Iterator[Piece]) -> Iterator[None]:
        try:
            for piece in pieces:
                exchange.add(choice, piece)
                if not piece.finish_reason:
                    yield None
        except Exception as error:
            self.error = self.error or as_api_error(error)
        self.unfinished -= 1
        yield None

    def result(self, job_hash: str) -> Json:
        response, error = None, self.error
        if self.exchange and not error:
            body = self.exchange.whole()
            response = {"status_code": 200, "request_id": body["id"], "body": body}
            error = ApiError(422, _CUT_SHORT, code="incomplete") if self.exchange.cut_short else None
        error_fields = error and {
            "code": error.code or _CODES.get(error.status, "invalid_request"),
            "message": f"Line {self.line.number}: {error.body()['error']['message']}",
        }
        return {
            "id": self.line.result_id(job_hash),
            "custom_id": self.custom_id,
            "response": response,
            "error": error_fields,
        }


def run_lines(lines: Iterable[InputLine], model: ServedModel, raw: bool, job_hash: str) -> Generator[Json, None, None]:
    """Memory holds only the lines under way, and those that have ended while an earlier one is still being written."""
    pending: deque[_PendingLine] = deque()

    def streams() -> Iterator[Iterator[None]]:
        for line in lines:
            pending.append(_PendingLine(line))
            yield from pending[-1].streams(model, raw)

    def finished() -> Iterator[Json]:
        while pending and not pending[0].unfinished:
            yield pending.popleft().result(job_hash)

    for _ in interleave(streams(), model.engine.parallel):
        yield from finished()
    yield from finished()
