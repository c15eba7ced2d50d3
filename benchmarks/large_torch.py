"""One of large.py's workers: the large workloads as a PyTorch user would write them, run eagerly with fused Adam.

    python benchmarks/large_torch.py WORKLOAD DATA.npz BATCH_SIZE

Images are channels-last, which is the faster layout on a CPU. The LSTM has no mask, which spares it some work.
"""

import sys
import time

import numpy as np
import torch
from torch import nn
from torch.nn import functional


def normed_conv(before, width, stride=1, size=3, groups=1):
    return [nn.Conv2d(before, width, size, stride, size // 2, groups=groups, bias=False), nn.BatchNorm2d(width)]


class Residual(nn.Module):
    def __init__(self, branch, shortcut=()):
        super().__init__()
        self.branch, self.shortcut = nn.Sequential(*branch), nn.Sequential(*shortcut)

    def forward(self, x):
        return self.branch(x) + self.shortcut(x)


def head(width):
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10)]


def resnet20():
    stack, before = [*normed_conv(3, 16), nn.ReLU(inplace=True)], 16
    for width in (16, 16, 16, 32, 32, 32, 64, 64, 64):
        stride = width // before
        branch = [*normed_conv(before, width, stride), nn.ReLU(inplace=True), *normed_conv(width, width)]
        stack += [Residual(branch, normed_conv(before, width, stride, 1) if stride > 1 else ()), nn.ReLU(inplace=True)]
        before = width
    return nn.Sequential(*stack, *head(64))


def mobilenet():
    stack, before = [*normed_conv(3, 32, 2), nn.ReLU6(inplace=True)], 32
    for width, repeats, first_stride in [
        (16, 1, 1),
        (24, 2, 2),
        (32, 3, 2),
        (64, 4, 2),
        (96, 3, 1),
        (160, 3, 2),
        (320, 1, 1),
    ]:
        for stride in [first_stride] + [1] * (repeats - 1):
            wide = before if width == 16 else 6 * before
            block = [*normed_conv(before, wide, size=1), nn.ReLU6(inplace=True)] if wide > before else []
            block += [*normed_conv(wide, wide, stride, groups=wide), nn.ReLU6(inplace=True)]
            block += normed_conv(wide, width, size=1)
            stack += [Residual(block)] if before == width else block
            before = width
    return nn.Sequential(*stack, *normed_conv(320, 1280, size=1), nn.ReLU6(inplace=True), *head(1280))


class CausalAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.inward, self.outward = nn.Linear(128, 3 * 128), nn.Linear(128, 128)

    def forward(self, x):
        query, key, value = self.inward(x).unflatten(-1, (3, 4, 32)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.outward(attended.transpose(1, 2).flatten(2))


def gpt():
    stack = [nn.Embedding(2000, 128)]
    for _ in range(4):
        stack.append(Residual([nn.LayerNorm(128), CausalAttention(), nn.Dropout(0.1)]))
        stack.append(
            Residual([nn.LayerNorm(128), nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 128), nn.Dropout(0.1)])
        )
    return nn.Sequential(*stack, nn.LayerNorm(128), nn.Linear(128, 2000))


class BiLstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.out = nn.Embedding(20_000, 128), nn.Linear(128, 2)
        self.lstm = nn.LSTM(128, 64, batch_first=True, bidirectional=True)

    def forward(self, x):
        _, (last, _) = self.lstm(self.words(x))
        return self.out(torch.cat(tuple(last), 1))


class TextCnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.out = nn.Sequential(nn.Embedding(20_000, 128), nn.Dropout(0.3)), nn.Linear(128, 2)
        self.convs = nn.Sequential(nn.Conv1d(128, 128, 5, 2), nn.ReLU(), nn.Conv1d(128, 128, 5, 2), nn.ReLU())

    def forward(self, x):
        return self.out(self.convs(self.words(x).transpose(1, 2)).amax(2))


MODELS = {"resnet20": resnet20, "mobilenet": mobilenet, "gpt": gpt, "bilstm": BiLstm, "text_cnn": TextCnn}

if __name__ == "__main__":
    model, data, batch_size = MODELS[sys.argv[1]](), np.load(sys.argv[2]), int(sys.argv[3])
    x, y = torch.from_numpy(data["x"]), torch.from_numpy(data["y"]).long()
    if x.ndim == 4:
        x, model = x.permute(0, 3, 1, 2), model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    while True:
        started = time.perf_counter()
        for inputs, labels in zip(x.split(batch_size), y.split(batch_size)):
            optimizer.zero_grad()
            functional.cross_entropy(model(inputs).flatten(0, -2), labels.flatten()).backward()
            optimizer.step()
        print(time.perf_counter() - started, flush=True)
        if not sys.stdin.readline():
            break
