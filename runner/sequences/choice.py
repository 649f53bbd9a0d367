"""Opens a file on the stepper that suits it and its runtime, and chooses the type of its keys and values."""

from collections.abc import Sequence
from os import PathLike

from runner.errors import InputError, ModelError
from runner.program import Program, TensorSpec
from runner.program.caches import private_caches
from runner.program.format import (
    BATCH_METHOD,
    DECODER_METHOD,
    EMBEDDING_METHOD,
    KV_TYPES,
    VISION_METHOD,
    read_declaration,
    takes_pictures,
)
from runner.runtime import open_runtime, prefers_native
from runner.runtime.native import NativeRuntime
from runner.sequences.convention import Convention
from runner.sequences.interface import Stepper
from runner.sequences.paged import PagedStepper
from runner.sequences.single import SingleStepper

_LONGEST_CHUNK = 256  # no more than Layout::kRewindTokens in csrc/state/layout.h, which bounds a window's memory


def open_stepper(
    program: Program,
    convention: Convention,
    *,
    data_paths: Sequence[str | PathLike[str]] = (),
    runtime: str = "auto",
    threads: int | None = None,
    kv: str | None = None,
) -> Stepper:
    """The stepper's own `kv` says whether the one asked for could be used."""
    if kv not in (None, *KV_TYPES):
        raise InputError(f"kv is {kv!r}, but must be one of {', '.join(KV_TYPES)}.")
    declaration = read_declaration(program)
    pictures = [EMBEDDING_METHOD, VISION_METHOD] if takes_pictures(program) else []
    if declaration and convention.prefill.method in ("forward", DECODER_METHOD) and prefers_native(runtime):
        chunk = _batch_chunk(program, convention.step.vocab_size)
        host = open_runtime(program, [BATCH_METHOD, *pictures], data_paths=data_paths, choice="native", threads=threads)
        assert isinstance(host, NativeRuntime)
        return PagedStepper(host, declaration, chunk, kv or _default_kv(program, BATCH_METHOD), bool(pictures))
    methods, shared = convention.methods, convention.shares_memory
    loaded = list(dict.fromkeys([*methods, *pictures]))
    opened = open_runtime(program, loaded, data_paths=data_paths, choice=runtime, threads=threads, share_memory=shared)
    if not isinstance(opened, NativeRuntime):
        return SingleStepper(opened, convention, None)
    caches = private_caches([program.methods[name] for name in methods if shared or name == convention.step.method])
    if not caches:
        return SingleStepper(opened, convention, None)
    kv = kv or _default_kv(program, convention.step.method)
    opened.keep_caches(convention.step.method, caches, kv)
    return SingleStepper(opened, convention, kv)


def _default_kv(program: Program, method: str) -> str:
    """Beside quantized weights, 16 bits lose next to nothing. Any other file stays exact."""
    return "fp16" if program.methods[method].has_quantized_weights() else "fp32"


def _batch_chunk(program: Program, vocab_size: int) -> int:
    match program.methods[BATCH_METHOD].outputs:
        case [TensorSpec(shape=(1, rows, size))] if rows > 0 and size == vocab_size:
            return min(rows, _LONGEST_CHUNK)
    raise ModelError(f"{program.path} is damaged: its {BATCH_METHOD} gives no logits. Download or export it again.")
