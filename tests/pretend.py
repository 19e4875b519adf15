"""An accelerator that needs no hardware: torch.device("pretend").

Its tensors are ordinary ones in host memory that carry another device's label. Each operation takes
the labels off, runs the CPU's kernel and puts them back. As on a GPU, tensors of the two sides do
not mix, and `waits` lists each place at which the host would have to wait for the device.

Importing this changes torch for good, so tests use it in a process of their own.
"""

import contextlib
import ctypes
import traceback

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from trl_components.graphs import recording

_setup_privateuseone_for_python_backend("pretend")
torch.pretend.synchronize = lambda device=None: _wait("synchronize")
torch.autograd.set_multithreading_enabled(False)

DEVICE, HOST = torch.device("pretend", 0), torch.device("cpu")
waits = []
refused_dtypes = set()
"""Add torch.float64 for a device like Apple's."""

_AS_ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# These give the host a number, or a tensor whose shape depends on values.
_WAITING = "_local_scalar_dense equal nonzero masked_select _unique2 unique_consecutive unique_dim"
_WAITING = {*_WAITING.split(), "bincount", "repeat_interleave", "_assert_async"}
# CUDA's kernels for these read the argument at this place on the host, if it is a tensor.
_READ_ARGUMENT = {"masked_fill_": 2, "index_fill_": 3, "normal": 1}
_is_capturing = False


@contextlib.contextmanager
def capturing():
    """Refuse what a CUDA graph cannot hold: a wait, or any copy from the host."""
    global _is_capturing
    _is_capturing = True
    try:
        yield
    finally:
        _is_capturing = False


class _DLTensorHead(ctypes.Structure):
    _fields_ = [("data", ctypes.c_void_p), ("device_type", ctypes.c_int), ("device", ctypes.c_int)]


_open_capsule = ctypes.PYFUNCTYPE(ctypes.POINTER(_DLTensorHead), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _labelled(tensor):
    if tensor.dtype in refused_dtypes:
        raise TypeError(f"The pretend device has no {tensor.dtype}.")
    whole = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
    capsule = torch.to_dlpack(whole if whole.numel() else whole.new_empty(1))
    _open_capsule(capsule, b"dltensor").contents.device_type = 12  # DLPack's "extension" device.
    layout = tensor.shape, tensor.stride(), tensor.storage_offset()
    return torch.ops.aten.as_strided.default.redispatch(
        _AS_ON_CPU, torch.from_dlpack(capsule), *layout
    )


def _host_storage(storage):
    return torch._C._construct_storage_from_data_pointer(storage.data_ptr(), HOST, storage.nbytes())


def _unlabelled(tensor):
    plain = torch.empty(0 if tensor.numel() else tensor.shape, dtype=tensor.dtype)
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return plain.set_(_host_storage(tensor.untyped_storage()), *layout) if tensor.numel() else plain


def _adopt(tensor, other):
    """Give `tensor` the memory and the shape of `other`."""
    layout = other.untyped_storage(), other.storage_offset(), other.shape, other.stride()
    torch.ops.aten.set_.source_Storage_storage_offset.redispatch(_AS_ON_CPU, tensor, *layout)
    return tensor


def _mapped(function, value):
    """`tree_map` would take as long as all the rest of an operation."""
    is_nested = isinstance(value, list | tuple) and type(value) is not torch.Size
    return type(value)([_mapped(function, x) for x in value]) if is_nested else function(value)


def _wait(reason):
    if _is_capturing:
        raise RuntimeError(f"A graph cannot hold {reason}.")
    ours = [x for x in traceback.extract_stack() if "/trl_components/" in x.filename]
    waits.append(f"{reason} in {ours[-1].name if ours else 'a test'}")


def _judge(name, arguments, options, tensors):
    if name in ("copy_", "_to_copy"):
        is_inplace = name == "copy_"
        source = arguments[is_inplace]
        if not isinstance(source, torch.Tensor):  # A number is an argument of the kernel.
            return
        target = arguments[0].device if is_inplace else options.get("device") or DEVICE
        is_queued = (options.get("non_blocking") or any(arguments[2:])) and not _is_capturing
        if source.device.type != target.type and not (is_queued and source.is_cpu):
            _wait(f"a copy to {target.type}")
        return
    if name in ("index", "_index_put_impl_") and not arguments[0].is_cpu:
        indices = [x for x in arguments[1] if x is not None]
        tensors = [x for x in tensors if not any(x is index for index in indices)]
        if any(index.is_cpu or index.dtype == torch.bool for index in indices):
            _wait("an index from the host, or a mask")
    writes_to_host = name.endswith("_") and tensors[0].is_cpu
    if writes_to_host or any(tensor.is_cpu and tensor.ndim for tensor in tensors):
        raise RuntimeError(f"{name} is given tensors of both the host and the device.")
    if options.get("generator") is not None:
        raise RuntimeError(f"{name} is given a generator of the host, to draw on the device.")
    read = arguments[_READ_ARGUMENT.get(name, len(arguments)) :][:1]
    if name in _WAITING or any(isinstance(x, torch.Tensor) and not x.is_cpu for x in read):
        _wait(name)


def _through_cpu(name, operation):
    takes_tensor = [str(argument.type) == "Tensor" for argument in operation._schema.arguments]
    takes_numbers = torch._C._should_allow_numbers_as_tensors(name)

    def kernel(*arguments, **options):
        if not takes_numbers:  # A Python kernel is handed the tensors of numbers as numbers.
            pairs = zip(arguments, takes_tensor, strict=False)
            arguments = [torch.as_tensor(x) if wanted else x for x, wanted in pairs]
        given = {}

        def to_host(value):
            if isinstance(value, torch.Tensor):
                twin = value if value.is_cpu else _unlabelled(value)
                given[id(twin)] = value, twin
                return twin
            return HOST if isinstance(value, torch.device) else value

        def to_device(result):
            if not isinstance(result, torch.Tensor):
                return result
            if id(result) not in given:
                return _labelled(result)
            own = given[id(result)][0]
            return own if own.shape == result.shape else _adopt(own, _labelled(result))

        plain = _mapped(to_host, arguments)
        named = {key: _mapped(to_host, value) for key, value in options.items()}
        _judge(name, arguments, options, [own for own, _ in given.values()])
        results = operation(*plain, **named)
        return results if options.get("device") == HOST else _mapped(to_device, results)

    return kernel


def _kernel(name, operation):
    if name in ("view", "as_strided", "_reshape_alias", "unfold", "set_", "is_set_to"):
        return lambda *arguments, **options: operation.redispatch(_AS_ON_CPU, *arguments, **options)
    if name == "resize_":
        return lambda x, size, **_: x if x.shape == tuple(size) else _adopt(x, x.new_empty(size))
    return _through_cpu(name, operation)


def _register():
    library, has = (
        torch.library.Library("aten", "IMPL"),
        torch._C._dispatch_has_kernel_for_dispatch_key,
    )
    # These have one kernel for all devices, which would look for more of a real backend.
    general = ("copy_", "_to_copy", "arange", "convolution", "convolution_backward")
    for full in torch._C._dispatch_get_all_op_names():
        name, _, overload = full.removeprefix("aten::").partition(".")
        is_needed = full.startswith("aten::") and (has(full, "CPU") or name in general)
        if is_needed and not has(full, "CompositeImplicitAutograd"):
            operation = getattr(getattr(torch.ops.aten, name), overload or "default")
            library.impl(operation, _kernel(name, operation), "PrivateUse1")
    return library


def _clone_storage(storage, usual=torch.UntypedStorage.clone):
    """`deepcopy` needs this, and only C++ can give a device an allocator."""
    if storage.device.type != "pretend":
        return usual(storage)
    copy = torch.empty(0, dtype=torch.uint8).set_(usual(_host_storage(storage)))
    return _labelled(copy).untyped_storage()


_library, torch.UntypedStorage.clone = _register(), _clone_storage


class _Tape(TorchDispatchMode):
    """Notes each operation with its tensors, and what it overwrites."""

    def __init__(self):
        super().__init__()
        self.operations, self.overwritten = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        for argument, value in zip(func._schema.arguments, args, strict=False):
            if argument.is_write and torch.Tag.inplace_view not in func.tags:
                self.overwritten += [(x, x.clone()) for x in tree_leaves(value)]
        results = func(*args, **(kwargs or {}))
        if not (func.is_view or torch.Tag.inplace_view in func.tags):
            self.operations.append((func, args, kwargs or {}, results))
        return results

    @torch.no_grad()
    def replay(self):
        launches.append("graph")
        with torch._C._DisableTorchDispatch():  # As on a GPU, no caller sees the kernels.
            for func, args, kwargs, held in self.operations:
                for old, new in zip(*map(tree_leaves, (held, func(*args, **kwargs))), strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.detach().copy_(new)


launches = []


def _capture(function):
    """Like a CUDA graph: capturing changes nothing, and a replay runs no Python of the function's.

    It reads and writes the same memory each time, with the same numbers from the host.
    """
    with torch.random.fork_rng([]), capturing(), _Tape() as tape:
        results = function()
    for tensor, value in reversed(tape.overwritten):
        tensor.detach().copy_(value)
    return tape.replay, results


@contextlib.contextmanager
def _noting_waits():
    before, noted = len(waits), []
    yield noted
    noted += waits[before:]


def allow_graphs():
    recording.noting_waits = _noting_waits
    recording.can_record = lambda device: device.type == "pretend"
    recording.warming_up, recording.capture = contextlib.nullcontext, _capture
