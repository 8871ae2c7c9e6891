#!/usr/bin/env python3
"""Measures examples/gpt2.cpp for docs/figures.md, and exits with 1 if a target is missed. Linux only."""

from __future__ import annotations

import argparse
import math
import os
import random
import re
import statistics
import subprocess
import sys
from pathlib import Path

WINDOWS, LENGTH = 16, 1024
MOST_LOSS = {8: 0.015, 4: 0.04}
MOST_BLOCK_BITS = 4.5
PROMPT, NEW_TOKENS = "The history of the city begins", 128


def report(line: str, met: bool) -> bool:
    print(line + ("" if met else "  MISSED"), flush=True)
    return met


def search(pattern: str, text: str) -> float:
    found = re.search(pattern, text)
    if found is None:
        sys.exit(f"no {pattern!r} in:\n{text}")
    return float(found[1])


def awkward_text() -> str:
    """Each character of the planes that have letters, before a contraction; then mixtures of troublesome ones."""
    characters = [chr(code) for code in range(0x34000) if not 0xD800 <= code <= 0xDFFF]
    pieces = [*" " * 6, *"\n\r\t\x1f\x85\xa0\u2003\u3000'''stdmS.,-1\u0663\xbd\xe9\u0301\u65e5\U0001f600"]
    pieces += ["re", "ll", "ve", "the", "<|endoftext|>"]
    return "".join(f"{c}'s" for c in characters) + "".join(random.Random(1).choices(pieces, k=100_000))


class Benchmark:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.program: Path = arguments.program.resolve()
        self.folder: Path = arguments.folder
        self.valid: Path = arguments.valid
        self.test: Path = arguments.test
        self.out: Path = arguments.out
        self.rounds: int = arguments.rounds

    def command(self, name: str, *options: object) -> list[str]:
        return [str(word) for word in (self.program, name, self.folder, *options)]

    def run(self, name: str, *options: object) -> str:
        return subprocess.run(self.command(name, *options), check=True, stdout=subprocess.PIPE, text=True).stdout

    def model_file(self, bits: int) -> Path:
        return self.out / f"gpt2-{bits}.safetensors"

    def their_tokens(self, path: Path) -> list[int]:
        from tokenizers import Tokenizer

        return list(Tokenizer.from_file(str(self.folder / "tokenizer.json")).encode(path.read_bytes().decode()).ids)

    def their_perplexity(self) -> float:
        import torch
        from transformers import GPT2LMHeadModel

        model = GPT2LMHeadModel.from_pretrained(self.folder, dtype=torch.float32)
        windows = torch.tensor(self.their_tokens(self.test)[: WINDOWS * LENGTH]).view(WINDOWS, 1, LENGTH)
        with torch.inference_mode():
            return math.exp(statistics.mean(float(model(ids, labels=ids, use_cache=False).loss) for ids in windows))

    def our_perplexity(self, *options: object) -> float:
        output = self.run("score", "--text", self.test, "--windows", WINDOWS, "--length", LENGTH, *options)
        return search(r"perplexity (\S+)", output)

    def tokenizer(self) -> bool:
        awkward = self.out / "awkward.txt"
        awkward.write_bytes(awkward_text().encode())
        met = True
        for path in (self.valid, self.test, awkward):
            ours = [int(line) for line in self.run("tokenize", "--text", path).split()]
            met &= report(
                f"{path.name}: {len(ours)} tokens, as the tokenizers package's", ours == self.their_tokens(path)
            )
        return met

    def accuracy(self) -> bool:
        theirs, ours = self.their_perplexity(), self.our_perplexity()
        met = report(f"float: perplexity {ours:.4f}, transformers {theirs:.4f}", abs(ours / theirs - 1) <= 0.001)
        for bits, most_loss in MOST_LOSS.items():
            path = self.model_file(bits)
            saved = self.run("quantize", "--text", self.valid, "--bits", bits, "--out", path)
            block_bits = search(r"with (\S+) bits", saved)
            score = self.our_perplexity("--model", path)
            met &= report(
                f"--bits {bits}: perplexity {score:.4f} ({score / ours - 1:+.2%}), {block_bits} bits in the blocks, "
                f"{path.stat().st_size / 1e6:.1f} MB",
                score / ours - 1 <= most_loss and (bits == 8 or block_bits <= MOST_BLOCK_BITS),
            )
        return met

    def generate(self, *options: object) -> tuple[float, int]:
        """Seconds, without loading, and the whole process's peak resident bytes."""
        command = self.command("generate", "--prompt", PROMPT, "--tokens", NEW_TOKENS, "--temperature", 0, *options)
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
        assert process.stderr is not None
        seconds = search(rf"{NEW_TOKENS} tokens in (\S+) s", process.stderr.read())
        return seconds, os.wait4(process.pid, 0)[2].ru_maxrss * 1024

    def speed(self) -> bool:
        path = self.model_file(4)
        rounds = [(self.generate(), self.generate("--model", path)) for _ in range(self.rounds)]
        for (slow, _), (fast, _) in rounds:
            print(f"float {NEW_TOKENS / slow:.1f} tokens/s, --bits 4 {NEW_TOKENS / fast:.1f}")
        ratio = statistics.median(slow / fast for (slow, _), (fast, _) in rounds)
        peak = max(peak for _, (_, peak) in rounds)
        share = peak / path.stat().st_size
        met = report(f"speed: {ratio:.2f}x float", ratio >= 3)
        return report(f"peak memory: {peak / 1e6:.1f} MB, {share:.2f}x the file", share < 1.5) and met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    # One to a run: a child's peak memory starts from its parent's, which the peers would raise.
    parser.add_argument("part", choices=["tokenizer", "accuracy", "speed"], help="speed needs accuracy's files")
    parser.add_argument("program", type=Path, help="examples/gpt2.cpp, compiled")
    parser.add_argument("folder", type=Path, help="a copy of openai-community/gpt2")
    parser.add_argument("valid", type=Path, help="WikiText-2's validation text")
    parser.add_argument("test", type=Path, help="its test text")
    parser.add_argument("--out", type=Path, default=Path("build/gpt2"), help="for the files that it makes")
    parser.add_argument("--rounds", type=int, default=3, help="of the timing")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    return 0 if getattr(Benchmark(arguments), arguments.part)() else 1


if __name__ == "__main__":
    sys.exit(main())
