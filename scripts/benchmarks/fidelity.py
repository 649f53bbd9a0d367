"""What each way of quantizing costs: ours, llama.cpp's and ExecuTorch's, against one fp32 reference on the same ids."""

import re
import struct
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import click
import numpy as np

from runner.exporter import export_checkpoint
from runner.generation import Session
from runner.program import read_program
from runner.validation.fidelity import SAMPLE, WINDOW, Fidelity, compare, cut_windows, predict, scored_tokens
from tokenizer import Tokenizer

OURS = {"q4": ("q4", False), "q4 --calibrate": ("q4", True), "q8": ("q8", False)}
GGUF_TYPES = ("Q4_0", "Q4_K_M", "Q8_0")
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)

Row = tuple[str, int | None, Fidelity]  # label, file size and result


@dataclass
class Bench:
    checkpoint: Path
    windows: list[list[int]]
    threads: int
    scratch: Path

    def __post_init__(self) -> None:
        self.reference = self._predict(self._export("fp32", False))

    def ours(self) -> Iterator[Row]:
        for label, recipe in OURS.items():
            yield self.pte(f"llama-main {label}", self._export(*recipe))

    def pte(self, label: str, path: Path) -> Row:
        return label, path.stat().st_size, compare(zip(self.windows, self.reference, self._predict(path), strict=True))

    def torchao(self) -> Row:
        """The quantizer and settings of export_llm's 8da4w with 8-bit embeddings, run by transformers, not exported."""
        import torch
        from torchao import quantization as ao
        from transformers import AutoModelForCausalLM

        torch.set_num_threads(self.threads)
        model = AutoModelForCausalLM.from_pretrained(self.checkpoint, dtype=torch.float32)
        search = {"intx_choose_qparams_algorithm": "hqq_scale_only"}
        embedding = ao.IntxWeightOnlyConfig(weight_dtype=torch.int8, granularity=ao.PerAxis(0), **search)
        linear = ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32), **search)
        ao.quantize_(model, embedding, lambda module, _: isinstance(module, torch.nn.Embedding))
        ao.quantize_(model, linear)
        with torch.no_grad():
            predictions = [
                model(torch.tensor([window[:-1]]), logits_to_keep=len(scored_tokens(window))).logits[0].log_softmax(-1)
                for window in self.windows
            ]
        result = compare(zip(self.windows, self.reference, (rows.numpy() for rows in predictions), strict=True))
        return "ExecuTorch 8da4w (its quantizer, in PyTorch)", None, result

    def llama_cpp(self, tools: Path, gguf: Path) -> Iterator[Row]:
        base, quantized = self.scratch / "reference.kld", self.scratch / "model.gguf"
        self._write_reference(base)
        for kind in GGUF_TYPES:
            _run(tools / "llama-quantize", gguf, quantized, kind, self.threads)
            settings = ("-c", WINDOW, "-b", WINDOW, "-t", self.threads, "--kl-divergence", "--kl-divergence-base", base)
            report = _run(tools / "llama-perplexity", "-m", quantized, *settings)
            yield f"llama.cpp {kind}", quantized.stat().st_size, self._parse(report)

    def _export(self, quant: str, calibrate: bool) -> Path:
        return export_checkpoint(
            self.checkpoint, self.scratch / f"{quant}-{calibrate}", quant=quant, calibrate=calibrate
        )

    def _predict(self, path: Path) -> list[np.ndarray]:
        with closing(Session(read_program(path), threads=self.threads)) as session:
            click.echo(f"{path.parent.name}/{path.name}: running on the {session.runtime.name} runtime", err=True)
            return [predict(session, window) for window in self.windows]

    def _write_reference(self, path: Path) -> None:
        """Our ids and reference as llama-perplexity saves its own: each row as 16-bit steps above a floor."""
        vocab_size = self.reference[0].shape[1]
        with path.open("wb") as file:
            file.write(struct.pack("<8s3i", b"_logits_", WINDOW, vocab_size, len(self.windows)))
            file.write(np.array(self.windows, np.int32).tobytes())
            for row in (row for rows in self.reference for row in rows):
                floor = max(row.min(), row.max() - 32)
                step = (row.max() - floor) / 65535
                steps = np.rint(np.maximum(row - floor, 0) / step).astype(np.uint16)
                file.write(struct.pack("<2f", step, floor) + np.pad(steps, (0, vocab_size % 2)).tobytes())

    def _parse(self, report: str) -> Fidelity:
        def figure(label: str) -> tuple[float, float]:
            if not (match := re.search(rf"{label}\s*:\s*([\d.]+)\D+([\d.]+)", report)):
                raise click.ClickException(f"llama-perplexity did not report {label}: {report[-300:]}")
            return float(match[1]), float(match[2])

        tokens = sum(len(rows) for rows in self.reference)
        perplexities = figure(r"Mean PPL\(Q\)")[0], figure(r"Mean PPL\(base\)")[0]
        return Fidelity(tokens, *perplexities, *figure(r"Mean\s+KLD"), figure("Same top p")[0] / 100)


def _run(*args: object) -> str:
    result = subprocess.run(list(map(str, args)), capture_output=True, encoding="utf-8", errors="replace")
    if result.returncode:
        raise click.ClickException(f"{args[0]} failed: {result.stderr[-300:]}")
    return result.stdout + result.stderr


def _print(label: str, size: int | None, result: Fidelity) -> None:
    click.echo(
        f"| {label} | {f'{size / 1e6:.1f}' if size else ''} | {result.mean_kl:.4f} ± {result.mean_kl_error:.4f} "
        f"| {result.top1_agreement:.1%} | {result.perplexity:.2f} | {result.reference_perplexity:.2f} |"
    )


@click.command(help=__doc__)
@click.argument("checkpoint", type=_FOLDER)
@click.option("--text", type=_FILE, default=SAMPLE, help="By default the sample of `check --reference`.")
@click.option("--windows", type=click.IntRange(1), default=4, help=f"The most windows of {WINDOW} tokens to score.")
@click.option("--llama-cpp", type=_FOLDER, help="The folder of llama-quantize and llama-perplexity.")
@click.option("--gguf", type=_FILE, help="The checkpoint as a bf16 GGUF file, for llama.cpp.")
@click.option("--torchao", is_flag=True, help="Add ExecuTorch's 8da4w, reproduced in PyTorch. Needs transformers.")
@click.option("--pte", "programs", type=_FILE, multiple=True, help="Another export of the checkpoint to score.")
@click.option("--threads", type=click.IntRange(1), default=2)
def command(
    checkpoint: Path,
    text: Path,
    windows: int,
    llama_cpp: Path | None,
    gguf: Path | None,
    torchao: bool,
    programs: tuple[Path, ...],
    threads: int,
) -> None:
    if bool(llama_cpp) != bool(gguf):
        raise click.UsageError("--llama-cpp and --gguf go together.")
    tokenizer = Tokenizer.from_file(checkpoint)
    ids = tokenizer.encode(text.read_text(encoding="utf-8-sig"), add_special_tokens=False)
    whole = [window for window in cut_windows(ids, WINDOW, tokenizer.encode("")[:1]) if len(window) == WINDOW]
    if not whole:
        raise click.UsageError(f"{text} has {len(ids)} tokens, but a window takes {WINDOW}.")
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(checkpoint, whole[:windows], threads, Path(scratch))
        click.echo(f"{checkpoint.name} on {text.name}, {sum(map(len, bench.reference)):,} predictions\n")
        click.echo("| Weights | MB | Mean KL | Top-1 | Perplexity | In fp32 |\n|---|--:|--:|--:|--:|--:|")
        for row in bench.ours():
            _print(*row)
        for row in bench.llama_cpp(llama_cpp, gguf) if llama_cpp and gguf else ():
            _print(*row)
        for program in programs:
            _print(*bench.pte(program.name, program))
        if torchao:
            _print(*bench.torchao())
