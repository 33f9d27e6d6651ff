"""PyTorch's "cuda" tensors in the CPU's memory. Import this only once PyTorch is loaded.

Every tensor is really a CPU tensor, and its storage says where it claims to be. One that says nothing is on "cuda",
because autograd makes gradients where no `TorchFunctionMode` sees them.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ricci._base.lazy import imported
from ricci._base.locks import Lock
from ricci.errors import ArgumentError
from ricci.interop import triton_launch
from ricci.interop.patching import Patches
from ricci.reference.engine import allocations
from ricci.runtime.params import Param

torch: Any = imported("torch")
Tensor = torch.Tensor

GPU = torch.device("cuda", 0)
CUDA, HOST, PINNED = "cuda", "cpu", "pinned"

_lock = Lock()
_addressed: dict[int, weakref.ref[Any]] = {}  # storages whose address the program has asked for, by `id`


class _Current(threading.local):
    place = CUDA  # of what the running operator makes


_current = _Current()


def install(patches: Patches) -> None:
    patches.enter_context(_Mode())
    patches.set(triton_launch, "guard", _launching)
    # A mode belongs to a thread, and is off inside the call that it handles.
    patches.set(threading.Thread, "_bootstrap_inner", emulating(threading.Thread._bootstrap_inner))  # type: ignore[attr-defined]
    patches.set(torch.autograd, "_engine_run_backward", emulating(torch.autograd._engine_run_backward))
    patches.set(Tensor, "record_stream", lambda tensor, stream: None)  # PyTorch's own takes only its own streams
    for name in ("from_numpy", "frombuffer"):
        patches.set(torch, name, _giving_host_tensors(getattr(torch, name)))
    patches.set(
        torch.serialization, "default_restore_location", _restoring(torch.serialization.default_restore_location)
    )
    patches.set(torch.serialization, "location_tag", _tagging(torch.serialization.location_tag))
    hooks = torch.autograd.graph.saved_tensors_hooks
    patches.set(hooks, "__init__", _with_emulated_packing(hooks.__init__))


def emulating(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **keywords: Any) -> Any:
        if any(isinstance(each, _Mode) for each in torch.overrides._get_current_function_mode_stack()):
            return function(*args, **keywords)
        with _Mode():
            return function(*args, **keywords)

    return call


def is_on_gpu(values: Iterable[Any]) -> bool:
    """Whether any tensor among the values claims to be."""
    with torch._C.DisableTorchFunction():
        return any(_place(each) == CUDA for each in _tensors_in(values))


def place_named(device: Any) -> str:
    """The kind of device that a `device=` argument names."""
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == CUDA and device.index:
        raise RuntimeError(f"CUDA error: invalid device ordinal. Ricci emulates one GPU, so there is no {device}.")
    return str(device.type)


def _storage(tensor: Any) -> Any:
    """None for a sparse tensor, or for one of `vmap`."""
    try:
        return tensor.untyped_storage()
    except RuntimeError:
        return None


def _place(tensor: Any) -> str:
    return getattr(_storage(tensor), "_ricci_place", CUDA) if tensor.is_cpu else str(tensor.device.type)


def _settle(result: Any, place: str) -> Any:
    """Gives new tensors their place. A view keeps that of its storage."""
    for each in _tensors_in([result]):
        if (storage := _storage(each)) is not None:
            vars(storage).setdefault("_ricci_place", place)
    return result


def _tensors_in(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, tuple) or (isinstance(value, list) and value and not isinstance(value[0], int | float)):
            yield from _tensors_in(value)


def _moved(source: Any, result: Any, place: str) -> Any:
    """`result` is what a conversion on the CPU made of `source`. A move to another place must be a copy."""
    if isinstance(source, Tensor):
        is_move = (_place(source) == CUDA) != (place == CUDA) and _storage(result) is _storage(source)
    else:
        is_move = place == CUDA  # it may share a NumPy array's memory
    return _settle(result.clone() if is_move else result, place)


def _to(tensor: Any, *args: Any, **keywords: Any) -> Any:
    target = args[0] if args else keywords.get("device", keywords.get("other"))
    place = _place(target if isinstance(target, Tensor) else tensor)
    if isinstance(target, str | int | torch.device) and (place := place_named(target)) == CUDA:
        if args:
            args = (HOST, *args[1:])
        else:
            keywords["device"] = HOST
    return _moved(tensor, Tensor.to(tensor, *args, **keywords), HOST if place == PINNED else place)


def _cuda(tensor: Any, device: Any = None, non_blocking: bool = False, **options: Any) -> Any:
    return _to(tensor, device or CUDA, **options)


def _wide_product(function: Any, *operands: Any, out_dtype: Any, **options: Any) -> Any:
    """PyTorch has `out_dtype` only for GPUs."""
    return function(*(each.to(out_dtype or each.dtype) for each in operands), **options)


def _call_as_on_gpu(function: Any, args: Any, keywords: dict[str, Any]) -> Any:
    """Computes in float32 where a GPU does and the CPU does not."""
    is_cast = _is_autocasting(HOST) and _is_cast_to_float32(function)
    if not is_cast and function not in _SUMMED_IN_FLOAT32:
        return function(*args, **keywords)
    values = (*args, *keywords.values())
    if keywords.get("out") is not None or any(isinstance(each, torch.dtype) for each in values):
        return function(*args, **keywords)
    dtypes = {each.dtype for each in _tensors_in(values) if each.is_floating_point()}
    if not is_cast and (len(dtypes) != 1 or not dtypes <= _HALVES):  # PyTorch judges a mix
        return function(*args, **keywords)
    result = function(*map(_widened, args), **{name: _widened(each) for name, each in keywords.items()})
    return result if _is_autocasting(HOST) else result.to(dtypes.pop())


def _is_cast_to_float32(function: Any) -> bool:
    # A custom operator may have the name of one of PyTorch's.
    is_custom = not getattr(function, "_qualified_op_name", "aten::").startswith("aten::")
    return getattr(function, "__name__", "") in _IN_FLOAT32 and not is_custom


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in _HALVES else value


def _data_ptr(tensor: Any) -> int:
    # Triton asks for the address of every argument.
    if not sys._getframe(2).f_globals.get("__name__", "").startswith(("triton.", "ricci.")):
        storage = tensor.untyped_storage()
        _addressed[id(storage)] = weakref.ref(storage)
    return int(Tensor.data_ptr(tensor))  # a subclass's own method may be the caller


_METHODS: dict[object, Callable[..., Any]] = {
    Tensor.device.__get__: lambda tensor: GPU if _place(tensor) == CUDA else tensor.device,
    Tensor.is_cuda.__get__: lambda tensor: _place(tensor) == CUDA,
    Tensor.is_cpu.__get__: lambda tensor: _place(tensor) in (HOST, PINNED),
    Tensor.get_device: lambda tensor: 0 if _place(tensor) == CUDA else -1,
    Tensor.is_pinned: lambda tensor, device=None: _place(tensor) == PINNED,
    Tensor.pin_memory: lambda tensor, device=None: _settle(tensor.clone(), PINNED),
    Tensor.data_ptr: _data_ptr,
    Tensor.to: _to,
    Tensor.type_as: _to,
    Tensor.cuda: _cuda,
    Tensor.cpu: lambda tensor, **options: _to(tensor, HOST, **options),
    # These take a device, but put nothing there.
    torch.device: torch.device,
    torch._C._nn._parse_to: torch._C._nn._parse_to,
}
_CONVERSIONS = (torch.as_tensor, torch.asarray)
_PRODUCTS = (torch.mm, torch.bmm, torch.addmm, torch.baddbmm)
# What autocast computes in float32 on a GPU, and not on the CPU.
_NAMES_IN_FLOAT32 = (
    "__pow__ __rdiv__ __rpow__ __rtruediv__ acos asin cosh cosine_similarity cumprod cumsum dist erfinv exp expm1 "
    "group_norm layer_norm log log10 log1p log2 log_softmax logsumexp norm normalize pdist pow reciprocal renorm "
    "rsqrt sinh softmax softmin softplus sum tan"
)
_IN_FLOAT32 = frozenset(_NAMES_IN_FLOAT32.split())
# The CPU's kernels for these keep sums in 16 bits, so a test that compares with them would fail a correct kernel.
_SUMMED_IN_FLOAT32 = frozenset(
    getattr(owner, name)
    for name in ("cross_entropy", "group_norm", "layer_norm", "log_softmax", "nll_loss")
    for owner in (torch, torch.nn.functional, torch.special, Tensor)
    if hasattr(owner, name)
)
_HALVES = frozenset((torch.float16, torch.bfloat16))
_is_autocasting = torch.is_autocast_enabled
_defaults = imported("torch.utils._device")
_CONSTRUCTORS = _defaults._device_constructors()


class _Mode(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, function: Any, types: Any, args: Any = (), keywords: Any = None) -> Any:
        keywords = dict(keywords or ())
        if (method := _METHODS.get(function)) is not None:
            return method(*args, **keywords)
        device = keywords.get("device")
        if device is None and function in _CONSTRUCTORS:
            device = _defaults.CURRENT_DEVICE
        if device is not None:
            place = place_named(device)
            keywords["device"] = HOST if place == CUDA else device
        else:
            place = CUDA if any(_place(each) == CUDA for each in _tensors_in((*args, *keywords.values()))) else HOST
        if hasattr(keywords.get("generator"), "host"):
            keywords["generator"] = keywords["generator"].host
        if keywords.get("pin_memory"):
            keywords["pin_memory"], place = False, PINNED
        if function in _PRODUCTS and "out_dtype" in keywords:
            return _settle(_wide_product(function, *args, **keywords), place)
        outer, _current.place = _current.place, place
        try:
            result = _call_as_on_gpu(function, args, keywords) if place == CUDA else function(*args, **keywords)
        finally:
            _current.place = outer
        if function in _CONVERSIONS and args:
            return _moved(args[0], result, place)
        return _settle(result, place)


def _giving_host_tensors(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **keywords: Any) -> Any:
        result = function(*args, **keywords)
        with torch._C.DisableTorchFunction():
            return _settle(result, HOST)

    return call


def _with_emulated_packing(start: Callable[..., None]) -> Callable[..., None]:
    """A checkpoint's hook notes each saved tensor's device, inside the operator and before its results have a place."""

    def call(self: Any, pack_hook: Callable[[Any], Any], unpack_hook: Callable[[Any], Any]) -> None:
        def pack(tensor: Any) -> Any:
            with torch._C.DisableTorchFunction():
                _settle(tensor, _current.place)
            return emulating(pack_hook)(tensor)

        start(self, pack, unpack_hook)

    return call


def _tagging(tag: Callable[[Any], str]) -> Callable[[Any], str]:
    """For `torch.save`."""
    return lambda storage: str(GPU) if getattr(storage, "_ricci_place", None) == CUDA else tag(storage)


def _restoring(restore: Callable[[Any, str], Any]) -> Callable[[Any, str], Any]:
    """For `torch.load`."""

    def call(storage: Any, location: str) -> Any:
        place = CUDA if location.startswith(CUDA) else HOST
        storage = restore(storage, HOST if place == CUDA else location)
        getattr(storage, "_untyped_storage", storage)._ricci_place = place
        return storage

    return call


@contextlib.contextmanager
def _launching(kernel: str, params: list[Param], values: list[Any]) -> Iterator[None]:
    """Refuses the host's tensors as a GPU would, and lets the kernel reach those whose addresses it is given."""
    with _lock, contextlib.ExitStack() as mapped:
        with torch._C.DisableTorchFunction():
            for param, value in zip(params, values, strict=True):
                array = getattr(value, "array", value)  # of a tensor map
                if isinstance(array, Tensor) and array.numel() and _place(array) == HOST:
                    name = f" ({param.name})" if param.name else ""
                    raise ArgumentError(
                        f"{kernel}: a pointer argument{name} cannot be accessed from Triton, since it is a CPU tensor. "
                        "Move it with .cuda()."
                    )
            for storage in _reachable(values):
                start = storage.data_ptr()
                if allocations.Snapshot().holding(start) is None:
                    allocations.map_memory(start, storage.nbytes(), start, storage)
                    mapped.callback(allocations.unmap_memory, start)
        yield


def _reachable(values: list[Any]) -> list[Any]:
    """The storages that integers point into, in the values themselves, in tables, and in tables of tables."""
    candidates = []
    for key, reference in list(_addressed.items()):
        if (storage := reference()) is None:
            del _addressed[key]
        elif storage.nbytes() and getattr(storage, "_ricci_place", CUDA) != HOST:
            candidates.append(storage)
    if not candidates:
        return []
    numbers = [each for each in values if type(each) is int and 0 < each < 2**63]
    tables = [torch.tensor(numbers, dtype=torch.int64, device=HOST)]
    tables += [_words(each.untyped_storage()) for each in values if _may_hold_addresses(each)]
    found: list[Any] = []
    while tables and candidates:
        words = tables.pop().numpy()
        starts = [each.data_ptr() for each in candidates]
        words = words[words >= min(starts)]
        is_hit = [
            ((at <= words) & (words < at + each.nbytes())).any() for at, each in zip(starts, candidates, strict=True)
        ]
        hits = [each for each, hit in zip(candidates, is_hit, strict=True) if hit]
        candidates = [each for each, hit in zip(candidates, is_hit, strict=True) if not hit]
        found += hits
        tables += map(_words, hits)
    return found


def _may_hold_addresses(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.int64, torch.uint64, torch.uint8, torch.int8)


def _words(storage: Any) -> Any:
    return torch.empty(0, dtype=torch.int64, device=HOST).set_(storage, 0, (storage.nbytes() // 8,))
