"""Each template against torch's equivalent and a device-to-device copy. Every result is checked."""

from __future__ import annotations

import argparse
import math
import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from common import report_target

import ricci
from ricci import templates

GPU_ELEMENTS, REFERENCE_ELEMENTS = 1 << 28, 1 << 14
ROUNDS, REPEATS = 7, 2
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
CASTS = (
    (torch.float32, torch.float16),
    (torch.float32, torch.bfloat16),
    (torch.bfloat16, torch.float32),
    (torch.float64, torch.float32),
    (torch.int32, torch.float32),
)

Work = Callable[[], object]
Draw = Callable[[torch.dtype], torch.Tensor]


class Case(NamedTuple):
    template: str
    detail: str
    nbytes: int  # read plus written
    ours: Work
    peers: Sequence[Work]  # the fastest counts
    is_right: bool = False


class Result(NamedTuple):
    detail: str
    percent_of_copy: float
    percent_slower: float


def name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def checked(case: Case, *outputs: torch.Tensor, tolerance: float = 0) -> Case:
    """Runs ours and the first peer from the same state, and compares what they write."""
    saved = [each.clone() for each in outputs]
    case.peers[0]()
    expected = [each.clone() for each in outputs]
    for output, before in zip(outputs, saved, strict=True):
        output.copy_(before)
    case.ours()
    agree = partial(torch.allclose, rtol=tolerance, atol=tolerance) if tolerance else torch.equal
    return case._replace(is_right=all(map(agree, outputs, expected)))


def elementwise(draw: Draw) -> Iterator[Case]:
    for dtype in (*FLOATS, torch.int32):
        x, y, out = draw(dtype), draw(dtype), draw(dtype)
        ours, peer = partial(templates.vector_add(dtype), x, y, out), partial(torch.add, x, y, out=out)
        yield checked(Case("vector_add", name(dtype), 3 * x.nbytes, ours, [peer]), out)
        ours, peer = partial(templates.axpy(dtype), 2, x, y), partial(y.add_, x, alpha=2)
        yield checked(Case("axpy", name(dtype), 3 * x.nbytes, ours, [peer]), y)
        ours, peer = partial(templates.fill(dtype), 3, out), partial(out.fill_, 3)
        yield checked(Case("fill", name(dtype), out.nbytes, ours, [peer]), out)
    for source, target in CASTS:
        x, out = draw(source), draw(target)
        ours, peer = partial(templates.cast(source, target), x, out), partial(out.copy_, x)
        yield checked(Case("cast", f"{name(source)} to {name(target)}", x.nbytes + out.nbytes, ours, [peer]), out)


def adam(draw: Draw) -> Iterator[Case]:
    options = {"lr": 0.1, "eps": 1e-3, "weight_decay": 0.1}
    for dtype in FLOATS:
        if dtype is torch.float16:  # It needs float32 moments, which the peer does not take.
            continue
        param, grad, mean, square = arrays = draw(dtype), draw(dtype), draw(dtype), draw(dtype).abs_().add_(0.1)
        ours = partial(templates.adam(dtype), *arrays, 10, decoupled=True, **options)
        # The operator behind AdamW(fused=True), without the optimizer's Python or its update of the step.
        lists = [param], [grad], [mean], [square], [], [torch.tensor(10.0, device=param.device)]
        peer = partial(torch._fused_adamw_, *lists, beta1=0.9, beta2=0.999, amsgrad=False, maximize=False, **options)
        case = Case("adam", name(dtype), 7 * param.nbytes, ours, [peer])
        yield checked(case, param, mean, square, tolerance=max(4 * torch.finfo(dtype).eps, 1e-5))


def reductions(draw: Draw) -> Iterator[Case]:
    for dtype in (*FLOATS, torch.int32):
        x = draw(dtype).add_(1)  # a sum that does not cancel, so that its error is relative
        wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else torch.int64
        total, largest = x.new_zeros((), dtype=wide), x.new_zeros(())
        ours, peer = partial(templates.sum(dtype), x, total), partial(torch.sum, x, 0, dtype=wide, out=total)
        case = Case("sum", name(dtype), x.nbytes, ours, [peer])
        yield checked(case, total, tolerance=1e-4 if dtype.is_floating_point else 0)
        ours, peer = partial(templates.max(dtype), x, largest), partial(torch.amax, x, 0, out=largest)
        yield checked(Case("max", name(dtype), x.nbytes, ours, [peer]), largest)
        if dtype.is_floating_point:  # torch has no single operator for integers
            ours = partial(templates.sum_of_squares(dtype), x, total)
            peers = [partial(torch.linalg.vector_norm, x, dtype=wide, out=total)]
            peers += [partial(torch.dot, x, x, out=total)] if dtype == wide else []
            ours()
            is_right = math.isclose(total.item(), x.double().square().sum().item(), rel_tol=1e-5)
            yield Case("sum_of_squares", name(dtype), x.nbytes, ours, peers, is_right)


def copies(draw: Draw) -> Iterator[Case]:
    for dtype in (torch.bfloat16, torch.float32, torch.float64):
        x, out = draw(dtype), draw(dtype)
        columns = 1 << x.numel().bit_length() // 2
        rows = x.numel() // columns // 16 * 16
        x, out = x[: rows * columns].view(rows, columns), out[: rows * columns].view(rows, columns)
        flipped, half = out.view(columns, rows), out.view(-1, columns // 2)[:rows]
        if ricci.device().compute_capability >= (9, 0):
            ours, peer = partial(templates.tma_copy(dtype), x, out), partial(out.copy_, x)
            yield checked(Case("tma_copy", name(dtype), 2 * x.nbytes, ours, [peer]), out)
            ours, peer = partial(templates.tma_transpose(dtype), x, flipped), partial(flipped.copy_, x.T)
            yield checked(Case("tma_transpose", name(dtype), 2 * x.nbytes, ours, [peer]), flipped)
        for layout, source, target in (("half rows", x[:, columns // 2 :], half), ("transposed", x.T, flipped)):
            ours, peer = partial(templates.strided_copy(dtype), source, target), partial(target.copy_, source)
            yield checked(
                Case("strided_copy", f"{name(dtype)} {layout}", 2 * target.nbytes, ours, [peer]), target.zero_()
            )


def median_seconds(works: Sequence[Work]) -> list[float]:
    """Device times. Every round runs all of them, in a new order, and nothing waits until the end."""
    marks: list[list[tuple[ricci.Event, ricci.Event]]] = [[] for _ in works]
    order, shuffler = list(range(len(works))), random.Random(0)
    for _ in range(ROUNDS):
        shuffler.shuffle(order)
        for index in order:
            works[index]()  # keeps the device busy, and flushes what another contender left in the cache
            start = ricci.Event().record()
            for _ in range(REPEATS):
                works[index]()
            marks[index].append((start, ricci.Event().record()))
    ricci.synchronize()
    return [statistics.median(start.elapsed_ms(end) for start, end in each) / 1e3 / REPEATS for each in marks]


def report(results: dict[str, list[Result]]) -> None:
    print("\nThe worst case of each template:")
    for template, rows in results.items():
        if template != "strided_copy":  # its layout, more than its code, limits its bandwidth
            worst = min(rows, key=lambda row: row.percent_of_copy)
            what = f"{template} {worst.detail}, of device-copy bandwidth"
            report_target(what, worst.percent_of_copy, 90, "%", at_least=True)
        worst = max(rows, key=lambda row: row.percent_slower)
        report_target(f"{template} {worst.detail}, slower than torch", worst.percent_slower, 3, "%")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--elements", type=int, help=f"in each array; {GPU_ELEMENTS:,} on a GPU")
    device = ricci.device()
    n = parser.parse_args().elements
    if n is None:
        n = REFERENCE_ELEMENTS if device.is_reference else GPU_ELEMENTS
    if n < 1024:
        parser.error("--elements must be 1024 or more.")
    print(f"{device.name}, torch {torch.__version__}, {n:,} elements")
    if device.is_reference:
        print("This is the reference device, so the size is small, and the times say nothing about a GPU.")
    place = "cpu" if device.is_reference else f"cuda:{device.index}"
    torch.manual_seed(0)

    def draw(dtype: torch.dtype) -> torch.Tensor:
        if dtype.is_floating_point:
            return torch.randn(n, dtype=dtype, device=place)
        return torch.randint(-(1 << 26), 1 << 26, (n,), dtype=dtype, device=place)

    original = draw(torch.float32)
    copy = partial(torch.empty_like(original).copy_, original)
    results: dict[str, list[Result]] = {}
    wrong = []
    print(f"{'':36}{'us':>8}{'torch us':>10}{'GB/s':>8}{'copy GB/s':>11}{'of copy':>9}")
    for family in (elementwise, adam, reductions, copies):
        for case in family(draw):
            if not case.is_right:
                wrong.append(f"{case.template} {case.detail}")
                continue
            copy_time, ours, *peers = median_seconds([copy, case.ours, *case.peers])
            speed, copy_speed = case.nbytes / ours / 1e9, 2 * original.nbytes / copy_time / 1e9
            result = Result(case.detail, 100 * speed / copy_speed, 100 * (ours / min(peers) - 1))
            results.setdefault(case.template, []).append(result)
            print(
                f"{case.template + ' ' + case.detail:36}{ours * 1e6:8.0f}{min(peers) * 1e6:10.0f}"
                f"{speed:8.0f}{copy_speed:11.0f}{result.percent_of_copy:8.1f}%"
            )
    report(results)
    if wrong:
        raise SystemExit(f"These differ from torch, and were not timed: {', '.join(wrong)}.")


if __name__ == "__main__":
    main()
