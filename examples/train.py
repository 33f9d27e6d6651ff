"""Trains a small PyTorch model on scikit-learn's digits, with Ricci in the loop.

The norm and the activation are Ricci operators, clipping and Adam take all the weights at once, the loss is logged
without a wait, and a profile shows the kernels.

It needs torch, scikit-learn and the nvrtc extra, and runs with or without a GPU:

    python examples/train.py
    torchrun --nproc-per-node 2 examples/train.py --norm language
"""

import argparse
import contextlib
import os
import sys

import torch
import torch.distributed as dist

# PyTorch imports this at an optimizer's first use, and its default arguments hold the process group of that time. The
# group's threads would then outlive `destroy_process_group`, and one that is still at work aborts the process's exit.
import torch.distributed.nn
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import ricci

RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
BATCH, LEARNING_RATE, MAX_NORM = 128, 5e-3, 1.0

if torch.cuda.is_available():
    DEVICE = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    torch.cuda.set_device(DEVICE)  # Ricci follows it
else:
    DEVICE = torch.device("cpu")
    os.environ["RICCI_DEVICE"] = "cpu"

from rmsnorm import EPS, NORMS  # noqa: E402 (it compiles for the device that was chosen above)

kernels = ricci.compile("""
__global__ void silu(const float* x, float* y, long long n) {
    long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;
    if (i < n) y[i] = x[i] / (1 + expf(-x[i]));
}
__global__ void silu_backward(const float* x, const float* dy, float* dx, long long n) {
    long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;
    if (i >= n) return;
    float s = 1 / (1 + expf(-x[i]));
    dx[i] = dy[i] * s * (1 + x[i] * (1 - s));
}""")


def launch_silu(x, y):
    kernels["silu"].over(x.size)(x, y, x.size)


def launch_silu_backward(x, dy, dx):
    kernels["silu_backward"].over(x.size)(x, dy, dx, x.size)


silu_backward = ricci.op(launch_silu_backward, outputs=lambda x, dy: x)
silu = ricci.op(launch_silu, outputs=lambda x: x, backward=lambda dy, y, x: silu_backward(x, dy))


class Model(torch.nn.Module):
    def __init__(self, norm, activation):
        super().__init__()
        torch.manual_seed(0)
        self.hidden, self.out = torch.nn.Linear(64, 64), torch.nn.Linear(64, 10)
        self.scale, self.norm, self.activation = torch.nn.Parameter(torch.ones(64)), norm, activation

    def forward(self, x):
        return self.out(self.activation(self.norm(self.hidden(x), self.scale)))


def batches(x, y, steps):
    """This rank's share of each step's examples."""
    generator = torch.Generator().manual_seed(1)
    for step in range(1, steps + 1):
        chosen = torch.randperm(len(x), generator=generator)[:BATCH][RANK::WORLD].to(DEVICE)
        yield step, x[chosen], y[chosen]


def backward(model, x, y):
    model.zero_grad()
    loss = torch.nn.functional.cross_entropy(model(x), y)
    loss.backward()
    for parameter in model.parameters() if WORLD > 1 else ():
        dist.all_reduce(parameter.grad.div_(WORLD))
    return loss


def train_with_ricci(norm, x, y, steps):
    model, losses = Model(norm, silu).to(DEVICE), []
    clip, adam, weights = ricci.templates.clip_norm(), ricci.templates.adam(), list(model.parameters())
    means, squares = ([torch.zeros_like(each) for each in weights] for _ in range(2))
    length = torch.zeros(1, device=DEVICE)

    def show(records):
        for record in records:
            losses.append(float(record.values))
            if record.step % 50 == 0:
                say(f"step {record.step:4}  loss {losses[-1]:.4f}")

    with ricci.MetricRing() as ring:
        for step, inputs, labels in batches(x, y, steps):
            loss = backward(model, inputs, labels)
            gradients = [each.grad for each in weights]
            clip(gradients, MAX_NORM, length)
            with ricci.Batch() as batch:
                batch.add(*adam.bind(weights, gradients, means, squares, step, lr=LEARNING_RATE))
                ring.record("loss", loss, step, batch=batch)
            show(ring.drain())
        show(ring.drain(wait=True))
    return model, losses


def train_with_torch(x, y, steps):
    def norm(x, weight):
        return torch.nn.functional.rms_norm(x, weight.shape, weight, EPS)

    model, losses = Model(norm, torch.nn.functional.silu).to(DEVICE), []
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE)
    for _, inputs, labels in batches(x, y, steps):
        losses.append(backward(model, inputs, labels).item())
        torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
    return losses


def say(text):
    if RANK == 0:
        print(text, flush=True)


def main():
    parser = argparse.ArgumentParser(description="Trains a small model on digits, with Ricci in the loop.")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--norm", choices=NORMS, default="cuda", help="where the fused RMSNorm comes from")
    options = parser.parse_args()
    steps = max(options.steps, 1)
    if WORLD > 1:
        dist.init_process_group("nccl" if torch.cuda.device_count() >= WORLD else "gloo")
    images, digits = load_digits(return_X_y=True)
    split = train_test_split(images.astype("float32") / 16, digits, test_size=0.2, random_state=0, stratify=digits)
    x, test_x, y, test_y = (torch.from_numpy(each).to(DEVICE) for each in split)
    say(f"Training on {ricci.device()}, with {WORLD} rank{'s' * (WORLD > 1)}")

    with contextlib.ExitStack() as stack:
        try:
            profile = stack.enter_context(ricci.profile())
        except ricci.RicciError as error:
            profile = None
            say(f"No profile: {error}")
        model, losses = train_with_ricci(NORMS[options.norm], x, y, steps)
    say(profile.table() if profile else "")

    accuracy = (model(test_x).argmax(1) == test_y).float().mean().item()
    gap = max(abs(ours - theirs) for ours, theirs in zip(losses, train_with_torch(x, y, steps), strict=True))
    say(f"Test accuracy {accuracy:.1%}. The loss stayed within {gap:.1e} of a pure PyTorch run's.")
    if WORLD > 1:
        dist.destroy_process_group()
    return 0 if gap < 1e-3 else "The two runs differ."


if __name__ == "__main__":
    sys.exit(main())
