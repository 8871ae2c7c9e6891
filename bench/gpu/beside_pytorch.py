#!/usr/bin/env python3
"""Times torshq and PyTorch on the same GPU, turn and turn about, and prints a table of the medians."""

from __future__ import annotations

import argparse
import gc
import importlib
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import networks
import torch
from torch import nn
from torch.ao.quantization import get_default_qat_qconfig_mapping
from torch.ao.quantization.quantize_fx import prepare_qat_fx

Work = Callable[[], object]
Timer = Callable[[int], float]
SIDE = 8192
ROUNDS = 7
ROUND_MILLISECONDS = 40
FEWEST_CALLS = 12  # the host issues each call while the one before it runs, which the first of a round cannot show
CLASSIFIERS = {"resnet50": "resnet50", "mobilenetv3": "mobilenetv3_large_100", "vit": "vit_small_patch16_224"}
MODELS = tempfile.TemporaryDirectory()


def captured(work: Work) -> Work:
    stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        work()

    def replay(_owner_of_its_tensors: Work = work) -> None:
        graph.replay()

    return replay


def training_steps(network: Callable[[], nn.Module], shape: tuple[int, ...], quantized: bool) -> list[Work]:
    """One for each memory format. A float step is a CUDA graph; a quantization-aware one is FX's, and eager."""

    def step_in(memory_format: torch.memory_format) -> Work:
        model = network().train()
        if quantized:
            model = prepare_qat_fx(model, get_default_qat_qconfig_mapping("x86"), (torch.randn(shape),))
        model.cuda().to(memory_format=memory_format)
        x = torch.randn(shape, device="cuda").contiguous(memory_format=memory_format)
        labels = torch.randint(10, shape[:1], device="cuda")
        optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True, capturable=not quantized)

        def step() -> None:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), labels).backward()  # type: ignore[no-untyped-call]
            optimizer.step()

        return step if quantized else captured(step)

    formats = [torch.contiguous_format, torch.channels_last] if len(shape) == 4 else [torch.contiguous_format]
    return [step_in(memory_format) for memory_format in formats]


def device_copy() -> list[Work]:
    x, y = torch.randn(2, SIDE, SIDE, device="cuda")
    return [lambda: y.copy_(x)]


def learned_scale() -> list[Work]:
    x = torch.randn(SIDE, SIDE, device="cuda", requires_grad=True)
    upstream = torch.randn_like(x)
    scale = torch.tensor([0.02], device="cuda", requires_grad=True)
    zero = torch.tensor([128.0], device="cuda")

    def both_passes() -> object:
        y = torch._fake_quantize_learnable_per_tensor_affine(x, scale, zero, 0, 255, 1.0)
        return torch.autograd.grad(y, (x, scale), upstream)

    return [both_passes]


def int8_matmul() -> list[Work]:
    a, b = torch.randint(-128, 128, (2, 4096, 4096), device="cuda", dtype=torch.int8)
    return [lambda: torch._int_mm(a, b.t())]


def bf16_layers(rows: int) -> list[Work]:
    layers = nn.Sequential(*(nn.Linear(SIDE, SIDE, bias=False, device="cuda", dtype=torch.bfloat16) for _ in range(8)))
    x = torch.randn(rows, SIDE, device="cuda", dtype=torch.bfloat16)
    return [captured(partial(layers.requires_grad_(False), x))]


class Gpt2Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.before = nn.Sequential(nn.LayerNorm(768), nn.Linear(768, 3 * 768))
        self.after = nn.Linear(768, 768)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(768), nn.Linear(768, 3072), nn.GELU("tanh"), nn.Linear(3072, 768)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = (part.unflatten(2, (12, 64)).transpose(1, 2) for part in self.before(x).chunk(3, 2))
        mixed = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.after(mixed.transpose(1, 2).flatten(2))
        return torch.add(x, self.feed_forward(x))


def gpt2_blocks() -> nn.Module:
    with torch.device("cuda"):
        return nn.Sequential(*(Gpt2Block() for _ in range(12)))


def gpt2_step() -> list[Work]:
    model = gpt2_blocks()
    x, target = torch.randn(2, 8, 1024, 768, device="cuda")
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, fused=True, capturable=True)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            loss = nn.functional.mse_loss(model(x), target)
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()

    return [captured(step)]


def gpt2_forward() -> list[Work]:
    x = torch.randn(8, 1024, 768, device="cuda", dtype=torch.bfloat16)
    return [captured(partial(gpt2_blocks().bfloat16().requires_grad_(False), x))]


def classifier(name: str, batch: int) -> list[Work]:
    """In f16, channels-last. The same model is written for torshq, in f32."""
    model = importlib.import_module("timm").create_model(CLASSIFIERS[name]).eval().requires_grad_(False).cuda()
    x = torch.randn(batch, 3, 224, 224, device="cuda")
    for parameter in model.parameters():
        if not parameter.any():  # a residual branch starts as zeros, which no trained model has
            parameter.normal_(0, 0.1)
    torch.optim.swa_utils.update_bn([torch.randn(16, 3, 224, 224, device="cuda")], model)  # or the activations die out
    path = Path(MODELS.name, f"{name}_{batch}.onnx")
    if not path.exists():
        torch.onnx.export(model, (x,), path, dynamo=False, opset_version=20)
    model.half().to(memory_format=torch.channels_last)
    return [captured(partial(model, x.half().contiguous(memory_format=torch.channels_last)))]


@dataclass(frozen=True)
class Workload:
    name: str
    peer: str
    prepare: Callable[[], list[Work]]  # PyTorch's ways of doing it, of which the fastest counts
    goal: float  # for PyTorch's time over torshq's


MLP = partial(training_steps, networks.mlp, (64, 784))
CNN = partial(training_steps, networks.cnn, (128, 1, 28, 28))
RESNET = partial(training_steps, networks.resnet18, (64, 3, 224, 224))
WORKLOADS = [
    Workload("fake_quantize_tensor", "device copy", device_copy, 1 / 1.15),
    Workload("fake_quantize_channel", "device copy", device_copy, 1 / 1.15),
    Workload("learned_scale", "learnable fake quantization", learned_scale, 1.7),
    Workload("int8_matmul", "torch._int_mm", int8_matmul, 0.9),
    Workload("mlp_float", "CUDA graph", partial(MLP, False), 1 / 1.3),
    Workload("mlp_qat", "FX, eager", partial(MLP, True), 10),
    Workload("cnn_float", "CUDA graph", partial(CNN, False), 1 / 1.3),
    Workload("cnn_qat", "FX, eager", partial(CNN, True), 4),
    Workload("resnet18_float", "CUDA graph", partial(RESNET, False), 1 / 1.3),
    Workload("resnet18_qat", "FX, eager", partial(RESNET, True), 1),
    *(
        Workload(f"{kind}_{rows}", "bf16, CUDA graph", partial(bf16_layers, rows), goal)
        for kind in ("w4a8_channel", "w4a8_g128", "w4_g128", "w4_g128_bf16")
        for rows, goal in ((1, 2.5), (16, 2), (512, 0.9))
    ),
    Workload("gpt2_step_float", "autocast, CUDA graph", gpt2_step, 0.95),
    Workload("gpt2_step_qat", "autocast, CUDA graph", gpt2_step, 0.85),
    *(
        Workload(f"gpt2_{kind}", "bf16, CUDA graph", gpt2_forward, 1.1)
        for kind in ("int8", "int8_attention", "int8_bf16")
    ),
    *(
        Workload(
            f"{name}_{kind}_{batch}", "f16, CUDA graph", partial(classifier, name, batch), goal if batch > 1 else 1
        )
        for name, kind, goal in (
            ("resnet50", "int8", 1.5),
            ("mobilenetv3", "int8", 1.1),
            ("vit", "int8", 1.1),
            ("vit", "int8_attention", 1.1),
            ("vit", "int8_bf16", 1.1),
        )
        for batch in (1, 64)
    ),
]


def time_pytorch(work: Work, calls: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3 / calls


def run_torshq(program: subprocess.Popen[str], name: str, calls: int) -> list[float]:
    """The milliseconds of a call, and the most bytes held."""
    assert program.stdin is not None and program.stdout is not None
    print(name, calls, file=program.stdin, flush=True)
    answer = program.stdout.readline()
    if not answer:
        sys.exit(f"torshq's program stopped at {name}")
    return [float(word) for word in answer.split()]


def time_torshq(program: subprocess.Popen[str], name: str, calls: int) -> float:
    return run_torshq(program, name, calls)[0]


def medians(timers: list[Timer]) -> list[float]:
    for timer in timers:
        timer(8)
    calls = [max(FEWEST_CALLS, round(ROUND_MILLISECONDS / timer(3))) for timer in timers]
    rounds = [[timer(count) for timer, count in zip(timers, calls)] for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="workloads.cpp, built")
    parser.add_argument("names", nargs="*", help="run only the workloads whose names hold one of these")
    parser.add_argument("--profile", action="store_true", help="print torshq's kernels too, to standard error")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", module="torch|__main__")  # FX quantization is deprecated
    torch.backends.cuda.matmul.allow_tf32 = True
    torch.backends.cudnn.allow_tf32 = True
    torch.backends.cudnn.benchmark = True

    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    print("| workload | torshq, ms | PyTorch, ms | PyTorch's way | speed ratio | goal | GB of each |")
    print("| --- " * 7 + "|")
    with subprocess.Popen(
        [options.program, MODELS.name], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as program:
        for workload in WORKLOADS:
            if options.names and not any(name in workload.name for name in options.names):
                continue
            peers: list[Timer] = []
            gc.collect()
            torch.cuda.reset_peak_memory_stats()
            held = torch.cuda.memory_allocated()
            peers = [partial(time_pytorch, work) for work in workload.prepare()]
            ours, *theirs = medians([partial(time_torshq, program, workload.name), *peers])
            ratio = min(theirs) / ours
            goal = f"{workload.goal:.2f}" + ("" if ratio >= workload.goal else ", missed")
            cells = [workload.name, f"{ours:.3f}", f"{min(theirs):.3f}", workload.peer, f"{ratio:.2f}", goal]
            memory = run_torshq(program, workload.name, 1)[1], torch.cuda.max_memory_allocated() - held
            cells.append(", ".join(f"{size / 1e9:.2f}" for size in memory))
            print("| " + " | ".join(cells) + " |", flush=True)
            if options.profile:
                run_torshq(program, workload.name, 0)


if __name__ == "__main__":
    main()
