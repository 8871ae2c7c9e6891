"""Writes what PyTorch gives for every layer, loss, optimizer and schedule, for compare.cpp to check.

    python cases.py FILE.safetensors

A key is "group/case/part". compare.cpp builds the same cases, under the same names.
"""

import sys

import torch
from safetensors.torch import save_file
from torch import nn, optim
from torch.nn import functional as F
from torch.optim import lr_scheduler

written = {}


def write(prefix, named):
    for name, value in named:
        written[f"{prefix}{name}"] = value.detach().clone(memory_format=torch.contiguous_format)


def real(*shape):
    return (2 * torch.randn(shape)).requires_grad_()


def probability(*shape):
    return (0.05 + 0.9 * torch.rand(shape)).requires_grad_()


def leaves(value):
    if isinstance(value, tuple):
        return [leaf for part in value for leaf in leaves(part)]
    return [] if value is None else [value]


def layer(name, module, *inputs, call=None, training=True):
    """One forward and backward pass, from a state that is nothing like the initial one."""
    stem = f"layer/{name}/"
    for value in module.parameters():
        nn.init.normal_(value, std=0.4)
    for value in module.buffers():
        if value.is_floating_point():
            nn.init.uniform_(value, 0.5, 2)
    module.train(training)
    write(stem, [("training", torch.tensor(training))])
    write(stem + "input.", enumerate(inputs))
    write(stem + "state.", module.state_dict().items())
    outputs = leaves(call(module, *inputs) if call else module(*inputs))
    weights = [torch.randn_like(output) for output in outputs]
    sum((output * weight).sum() for output, weight in zip(outputs, weights)).backward()
    write(stem + "output.", enumerate(outputs))
    write(stem + "weight.", enumerate(weights))
    write(stem + "input_gradient.", [(place, x.grad) for place, x in enumerate(inputs) if x.requires_grad])
    write(stem + "gradient.", [(key, value.grad) for key, value in module.named_parameters()])
    write(stem + "buffer.", [(key, value) for key, value in module.named_buffers() if value.is_floating_point()])


def function(name, call, *inputs):
    layer(name, nn.Identity(), *inputs, call=lambda _, *operands: call(*operands))


def weighted_layers():
    layer("Linear", nn.Linear(5, 7), real(3, 2, 5))
    layer("Conv1d", nn.Conv1d(4, 6, 3, 2, 2, 2, 2), real(3, 4, 11))
    layer("Conv2d", nn.Conv2d(3, 5, (3, 2), (2, 1), (1, 2)), real(2, 3, 7, 6))
    layer("Conv2d depthwise", nn.Conv2d(4, 8, 3, 1, 2, 2, 4, bias=False), real(2, 4, 7, 6))
    layer("ConvTranspose2d", nn.ConvTranspose2d(4, 6, (3, 2), 2, (1, 0), (1, 0), 2), real(2, 4, 3, 5))
    layer("Embedding", nn.Embedding(6, 5, padding_idx=2), torch.randint(6, (4, 7)))
    layer("BatchNorm1d", nn.BatchNorm1d(5, 1e-3, 0.3), real(7, 5))
    layer("BatchNorm2d", nn.BatchNorm2d(5), real(3, 5, 4, 6))
    layer("BatchNorm2d in evaluation", nn.BatchNorm2d(5), real(3, 5, 4, 6), training=False)
    layer("LayerNorm", nn.LayerNorm((4, 6)), real(3, 4, 6))
    layer("RMSNorm", nn.RMSNorm(6), real(3, 4, 6))
    layer("GroupNorm", nn.GroupNorm(2, 6), real(3, 6, 4, 5))
    block = [nn.Conv2d(1, 4, 3, 1, 1, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    layer("Sequential", nn.Sequential(*block, nn.Linear(48, 5)), real(3, 1, 6, 8))


def stateless_layers():
    defaults = """Identity Flatten ReLU ReLU6 LeakyReLU ELU SELU GELU SiLU Mish Sigmoid LogSigmoid Tanh Hardtanh
        Hardsigmoid Hardswish Softplus Softsign GLU"""
    images = {name: getattr(nn, name)() for name in defaults.split()} | {
        "GELU by tanh": nn.GELU("tanh"),
        "Unflatten": nn.Unflatten(3, (2, 5)),
        "Softmax": nn.Softmax(1),
        "LogSoftmax": nn.LogSoftmax(-1),
        "MaxPool2d": nn.MaxPool2d((3, 2), 2, 1, (1, 2), ceil_mode=True),
        "AvgPool2d": nn.AvgPool2d(3, 2, 1, ceil_mode=True),
        "AvgPool2d without padding": nn.AvgPool2d((2, 3), None, 1, count_include_pad=False),
        "AdaptiveAvgPool2d": nn.AdaptiveAvgPool2d((3, 4)),
        "Upsample": nn.Upsample(scale_factor=1.7),
        "Upsample exactly": nn.Upsample(scale_factor=0.6, mode="nearest-exact"),
        "Upsample bilinearly": nn.Upsample(scale_factor=1.7, mode="bilinear"),
        "Upsample by corners": nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True),
    }
    for name, module in images.items():
        layer(name, module, real(2, 3, 7, 10))
    layer("Dropout in evaluation", nn.Dropout(), real(3, 5), training=False)
    layer("MaxPool1d", nn.MaxPool1d(3, 2, 1), real(2, 3, 10))
    layer("AvgPool1d", nn.AvgPool1d(3, ceil_mode=True), real(2, 3, 10))
    layer("AdaptiveAvgPool1d", nn.AdaptiveAvgPool1d(4), real(2, 3, 10))


def sequence_layers():
    layer("LSTM", nn.LSTM(3, 5), real(6, 2, 3))
    deep = {"num_layers": 2, "batch_first": True, "bidirectional": True}
    states = real(4, 2, 5), real(4, 2, 5)
    layer("LSTM deep", nn.LSTM(3, 5, **deep), real(2, 6, 3), *states, call=lambda m, x, h, c: m(x, (h, c)))
    layer("GRU", nn.GRU(3, 5, bias=False), real(6, 3))
    layer("GRU deep", nn.GRU(3, 5, **deep), real(2, 6, 3), real(4, 2, 5))

    later = torch.ones(5, 5, dtype=torch.bool).triu(1)
    padding = torch.tensor([[False] * 5, [False] * 3 + [True] * 2])
    layer(
        "MultiheadAttention causal",
        nn.MultiheadAttention(12, 3),
        real(5, 2, 12),
        call=lambda m, x: m(x, x, x, attn_mask=later, need_weights=False),
    )
    layer(
        "MultiheadAttention masked",
        nn.MultiheadAttention(12, 3, kdim=4, vdim=7, batch_first=True),
        *(real(2, 3, 12), real(2, 5, 4), real(2, 5, 7), padding, later[:3]),
        call=lambda m, q, k, v, of_padding, of_pairs: m(q, k, v, of_padding, attn_mask=of_pairs),
    )
    layer("TransformerEncoderLayer", nn.TransformerEncoderLayer(12, 3, 20, 0), real(5, 2, 12), later, padding)
    first = nn.TransformerEncoderLayer(12, 3, 20, 0, "gelu", batch_first=True, norm_first=True)
    layer("TransformerEncoderLayer norm first", first, real(2, 5, 12))


def pinball(output, target):
    quantiles = torch.tensor([0.1, 0.5, 0.9])
    error = target.unsqueeze(-1) - output
    return torch.maximum(quantiles * error, (quantiles - 1) * error).mean()


def functions():
    for loss in (F.mse_loss, F.l1_loss, F.huber_loss, F.smooth_l1_loss):
        function(loss.__name__, loss, real(4, 5), real(4, 5))
    for loss in (F.binary_cross_entropy, F.binary_cross_entropy_with_logits):
        function(loss.__name__, loss, probability(4, 5), probability(4, 5))
    function(
        "binary_cross_entropy_with_logits weighted",
        lambda x, y, w, p: F.binary_cross_entropy_with_logits(x, y, w, reduction="none", pos_weight=p),
        *(real(4, 5), probability(4, 5), torch.rand(4, 1), 3 * torch.rand(5)),
    )
    function("kl_div", lambda x, y: F.kl_div(x, y, reduction="batchmean"), real(4, 5), probability(4, 5))
    function("quantile_loss", pinball, real(4, 5, 3), real(4, 5))
    for loss in (F.cross_entropy, F.nll_loss):
        function(loss.__name__, loss, real(4, 5), torch.tensor([4, -100, 0, 2]))
    function(
        "cross_entropy smoothed",
        lambda x, y, w: F.cross_entropy(x, y, w, ignore_index=1, label_smoothing=0.2),
        *(real(3, 5, 4), torch.randint(5, (3, 4)), torch.rand(5)),
    )
    function(
        "cross_entropy of probabilities",
        lambda x, y, w: F.cross_entropy(x, y, w, label_smoothing=0.2),
        *(real(3, 5, 4), probability(3, 5, 4), torch.rand(5)),
    )
    operands = real(2, 3, 4), real(2, 5, 4), real(2, 5, 6), real(3, 5)
    function("scaled_dot_product_attention", F.scaled_dot_product_attention, *operands)
    for mode in ("constant", "reflect", "replicate", "circular"):
        function(f"pad {mode}", lambda x, mode=mode: F.pad(x, (2, 1, -1, 2), mode), real(2, 3, 5, 4))


def optimizer(name, make, clip=None):
    """Eight steps on a small network."""
    stem = f"optimizer/{name}/"
    model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))
    x, y = torch.randn(9, 5), torch.randn(9, 3)
    write(stem, [("x", x), ("y", y)])
    write(stem + "state.", model.state_dict().items())
    rule = make(model.parameters())
    for _ in range(8):
        rule.zero_grad()
        F.mse_loss(model(x), y).backward()
        if clip:
            clip(model.parameters(), 0.05)
        rule.step()
    write(stem + "trained.", model.state_dict().items())


def optimizers():
    optimizer("SGD", lambda p: optim.SGD(p, 0.1))
    optimizer("SGD with momentum", lambda p: optim.SGD(p, 0.1, 0.9, weight_decay=0.05))
    optimizer("SGD by Nesterov", lambda p: optim.SGD(p, 0.1, 0.8, nesterov=True))
    optimizer("Adam", optim.Adam)
    optimizer("Adam with decay", lambda p: optim.Adam(p, 0.02, (0.8, 0.9), 1e-3, 0.1))
    optimizer("AdamW", lambda p: optim.AdamW(p, 0.05))
    optimizer("RMSprop", optim.RMSprop)
    optimizer("RMSprop centered", lambda p: optim.RMSprop(p, 0.01, 0.9, 1e-3, 0.05, 0.5, centered=True))
    optimizer("clip_grad_norm", lambda p: optim.SGD(p, 0.5), nn.utils.clip_grad_norm_)
    optimizer("clip_grad_value", lambda p: optim.SGD(p, 0.5), nn.utils.clip_grad_value_)


def warm_up_then_cosine(rule):
    parts = [lr_scheduler.LinearLR(rule, 1 / 5, total_iters=4), lr_scheduler.CosineAnnealingLR(rule, 35)]
    return lr_scheduler.SequentialLR(rule, parts, [5])


def schedules():
    for name, make in {
        "step": lambda rule: lr_scheduler.StepLR(rule, 12),
        "cosine": lambda rule: lr_scheduler.CosineAnnealingLR(rule, 40, 0.1),
        "warm_up": warm_up_then_cosine,
        "one_cycle": lambda rule: lr_scheduler.OneCycleLR(rule, 1, 40, cycle_momentum=False),
    }.items():
        rule = optim.SGD([real(1)], 1)
        schedule = make(rule)
        factors = []
        for _ in range(40):
            factors.append(schedule.get_last_lr()[0])
            rule.step()
            schedule.step()
        write(f"schedule/{name}/", [("factors", torch.tensor(factors, dtype=torch.float32))])


def initializers():
    for name, module in {
        "Linear": nn.Linear(30, 2000),
        "Conv1d": nn.Conv1d(8, 2000, 3, groups=2),
        "Conv2d": nn.Conv2d(3, 2000, (3, 2)),
        "ConvTranspose2d": nn.ConvTranspose2d(3, 2000, (3, 2)),
        "Embedding": nn.Embedding(300, 50),
        "BatchNorm2d": nn.BatchNorm2d(5),
        "LayerNorm": nn.LayerNorm(5),
        "RMSNorm": nn.RMSNorm(5),
        "GroupNorm": nn.GroupNorm(2, 6),
        "LSTM": nn.LSTM(20, 300),
        "GRU": nn.GRU(20, 300),
        "MultiheadAttention": nn.MultiheadAttention(96, 3, kdim=40, vdim=70),
        "TransformerEncoderLayer": nn.TransformerEncoderLayer(384, 3),
    }.items():
        write(f"initial/{name}/", [(key, v) for key, v in module.state_dict().items() if v.is_floating_point()])


if __name__ == "__main__":
    torch.manual_seed(0)
    for group in (weighted_layers, stateless_layers, sequence_layers, functions, optimizers, schedules, initializers):
        group()
    save_file(written, sys.argv[1])
