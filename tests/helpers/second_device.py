"""A stand-in for a GPU: it answers to `cuda`, computes on the CPU, and refuses what CUDA refuses.

A tensor is on it if its storage is marked. Every call from Python into torch is watched, which moves and marks results
and checks arguments. The product takes its CUDA branches, as `is_cuda` is true.

Not covered: Triton, `torch.compile`, TorchScript, the inside of a backward pass, CUDA's own kernels, and memory.
"""

import contextlib
from unittest import mock

import torch
import torch._dynamo  # it takes stock of torch's functions as it is imported, so not within the block
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

DEVICE, HOST = torch.device("cuda", 0), torch.device("cpu")
NAME = "Stand-in"
MIXED = "Expected all tensors to be on the same device"

_PLACE = {"device": DEVICE, "is_cuda": True, "is_cpu": False}
_SHAPE_ONLY = {"view_as", "reshape_as", "expand_as", "tensor_split", "is_same_size", "result_type"}
_MAY_MIX = {*_SHAPE_ONLY, "copy_", "_foreach_copy_", "_has_compatible_shallow_copy_type", "__deepcopy__"}
_MAY_MIX |= {"_pack_padded_sequence", "_pad_packed_sequence", "backward"}
_NO_HOST_SCALARS = {"cat", "concat", "stack", "equal"}
_INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}
_IN_PLACE = {f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "and", "or", "xor")}
_PRODUCTS = {"matmul", "__matmul__", "mm", "bmm", "addmm", "einsum", "linear", "dot"}
_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}


def _memory(tensor):
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def _is_there(tensor):
    return "on_device" in _memory(tensor).__dict__


def _mark(result):
    for tensor in _tensors([result]):
        _memory(tensor).on_device = True
    return result


def _tensors(values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors(value)
    return found


def _names_it(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


def _parse_to(*given, **named):
    device, *rest = torch._C._nn._parse_to(*given, **named)
    return DEVICE if any(map(_is_there, _tensors(given))) else device, *rest


def _move(tensor, *given, copy=False, **named):
    """`Tensor.to`."""
    device, dtype, *_ = _parse_to(*given, **named)
    if device is not None and device.type == "meta":
        return tensor.to(device, dtype)
    there = _is_there(tensor) if device is None else _names_it(device)
    layout = named.get("memory_format", torch.preserve_format)
    moved = tensor.to(dtype=dtype or tensor.dtype, copy=copy or there != _is_there(tensor), memory_format=layout)
    return _mark(moved) if there else moved


_MOVES = {"to": _move, "type_as": _move, "cpu": lambda x: _move(x, HOST), "cuda": lambda x, *_: _move(x, DEVICE)}
_MOVES["_parse_to"] = _parse_to  # for `Module.to`


def _check_indexing(name, tensor, index, value=None, *_):
    """Indices may come from the host. A slice can be filled from anywhere, as that is a copy."""
    indices = [each for each in _tensors([index]) if each.ndim]
    if not _is_there(tensor) and any(map(_is_there, indices)):
        raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
    gathers = indices or isinstance(index, list) or hasattr(index, "__array__")
    if gathers and isinstance(value, Tensor) and value.ndim and _is_there(value) != _is_there(tensor):
        raise RuntimeError(f"{MIXED}, but {name} found cuda:0 and cpu")


def _check(name, args, kwargs, tensors):
    """For a call with at least one tensor on the device."""
    if name in ("numpy", "__array__") and not kwargs.get("force"):
        raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() to copy it to the host.")
    if "mkldnn" in name or name in ("apply_", "map_", "histogram"):
        raise NotImplementedError(f"Could not run '{name}' with arguments from the 'CUDA' backend.")
    if name in _PRODUCTS and not tensors[0].is_floating_point() and not tensors[0].is_complex():
        raise NotImplementedError(f"\"addmm_cuda\" not implemented for '{tensors[0].dtype}'")
    if name in _INDEXING:
        _check_indexing(name, *args)
    elif name == "_pack_padded_sequence" and _is_there(args[1]):
        raise RuntimeError("'lengths' argument should be a 1D CPU int64 tensor")
    elif name not in _MAY_MIX and name not in _RECURRENT and name != "grad":
        writes = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
        for place, tensor in enumerate(tensors):
            if not _is_there(tensor) and (tensor.ndim or name in _NO_HOST_SCALARS or (writes and not place)):
                raise RuntimeError(f"{MIXED}, but {name} found cuda:0 and cpu")


def _recurrent(function, args):
    """cuDNN only warns of weights that lie apart, and gathers them at every call. Here that is an error."""
    packed = isinstance(args[3], list)
    weights, train = args[2 + packed], args[6 + packed]
    if not all(map(_is_there, _tensors([args[0], args[1 + packed], weights]))):
        raise RuntimeError(f"{MIXED}, but a recurrent layer found cuda:0 and cpu")
    if torch.backends.cudnn.enabled and not all(hasattr(_memory(weight), "compact") for weight in weights):
        raise RuntimeError("RNN module weights are not part of single contiguous chunk of memory.")

    def refuse(_):
        raise RuntimeError("cudnn RNN backward can only be called in training mode")

    results = function(*args)
    for result in results:
        if result.requires_grad and not train and torch.backends.cudnn.enabled:
            result.register_hook(refuse)
    return _mark(results)


def _flatten_parameters(module):
    for weight in _tensors(module._flat_weights):
        _memory(weight).compact = True


class SecondDevice(TorchFunctionMode):
    """`operations` counts the calls that gave a tensor on the device; `compiled` has what `torch.compile` was given."""

    def __init__(self):
        super().__init__()
        self.operations, self.compiled = 0, []

    def compile(self, function, **_):
        self.compiled.append(function)
        return function

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        if name == "__get__":
            return self._attribute(function, args[0])
        if name in _MOVES:
            return _MOVES[name](*args, **kwargs)
        if name in ("device", "__set__", "untyped_storage"):
            return function(*args, **kwargs)
        tensors = _tensors((*args, *kwargs.values()))
        there = any(map(_is_there, tensors))
        if name in ("tensor", "as_tensor", "asarray"):
            return self._convert(function, *args, **kwargs)
        if there and name in _RECURRENT:
            return _recurrent(function, args)
        if there:
            _check(name, args, kwargs, tensors)
        if name in _INDEXING or name in _MAY_MIX:
            there = bool(tensors) and _is_there(tensors[0])
        if kwargs.get("device") is not None and (there := _names_it(kwargs["device"])):
            kwargs = kwargs | {"device": HOST}
        if there and kwargs.get("generator") is not None:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        result = function(*args, **kwargs)
        if name == "grad":  # each gradient is where its input is
            _mark([found for found, wanted in zip(result, _tensors([args[1]]), strict=True) if _is_there(wanted)])
        elif there and _tensors([result]):
            self.operations += 1
            _mark(result[0] if name.endswith("_sequence") else result)  # lengths stay on the host
        return result

    def _attribute(self, getter, tensor):
        name = getattr(getter.__self__, "__name__", "")
        if name in _PLACE and _is_there(tensor):
            return _PLACE[name]
        value = getter(tensor)
        return _mark(value) if isinstance(value, Tensor) and _is_there(tensor) else value

    def _convert(self, function, data, dtype=None, device=None, **named):
        """A tensor stays where it is, and anything else starts on the host."""
        made = function(data, dtype=dtype, **named)
        if isinstance(data, Tensor) and _is_there(data):
            _mark(made)
        return made if device is None else _move(made, device)


class _Autocast(torch.autocast):
    def __init__(self, device_type, *given, **named):
        super().__init__("cpu", *given, **named)


@contextlib.contextmanager
def second_device():
    """Within the block, torch has one GPU, and no Triton."""
    device, generator = SecondDevice(), torch.Generator()
    answers = {"is_available": True, "device_count": 1, "current_device": 0, "get_device_capability": (9, 0)}
    answers |= {"get_device_name": NAME, "get_rng_state": generator.get_state(), "is_current_stream_capturing": False}
    answers |= dict.fromkeys(("set_rng_state", "manual_seed_all", "synchronize", "set_sync_debug_mode"))
    cuda = {name: lambda *_, answer=answer, **__: answer for name, answer in answers.items()}
    with (
        mock.patch.multiple(torch.cuda, default_generators=(generator,), **cuda),
        mock.patch.multiple(torch, compile=device.compile, autocast=_Autocast),
        mock.patch.object(nn.RNNBase, "flatten_parameters", _flatten_parameters),
        mock.patch("skelbbc.motion.distance._fused_version", lambda: None),
        device,
    ):
        yield device
