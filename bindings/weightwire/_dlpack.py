"""Reads a DLPack capsule, of version 1 or from before versions."""

import ctypes
from typing import Any, NamedTuple

_CPU, _CUDA, _CUDA_HOST = 1, 2, 3
_READ_ONLY, _IS_COPIED = 1, 2
_FAMILIES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_NAMED = {
    6: "bool",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
    17: "float4_e2m1fn",
}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


# Prototypes of our own: those of ctypes.pythonapi are shared with the whole process.
_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_contents = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Export(NamedTuple):
    #: It is never marked as used, so it holds the memory and calls the deleter when it goes.
    capsule: object
    address: int
    dtype: str
    element_bytes: int
    shape: tuple[int, ...]
    #: In elements. None means contiguous.
    strides: tuple[int, ...] | None
    gpu: int | None
    writable: bool


def export(tensor: Any) -> Export:
    """Raises BufferError with the reason if `tensor` cannot lend its own memory."""
    # Nothing is read now, so the producer need not synchronise.
    stream = {"stream": -1} if tensor.__dlpack_device__()[0] == _CUDA else {}
    try:
        capsule = tensor.__dlpack__(max_version=(1, 1), copy=False, **stream)
    except TypeError:
        capsule = tensor.__dlpack__(**stream)

    flags = 0
    if _is_named(capsule, b"dltensor_versioned"):
        versioned = _Versioned.from_address(_contents(capsule, b"dltensor_versioned"))
        if versioned.major != 1:
            raise BufferError(f"it speaks DLPack {versioned.major}, and weightwire speaks 1")
        view, flags = versioned.tensor, versioned.flags
    elif _is_named(capsule, b"dltensor"):
        view = _Tensor.from_address(_contents(capsule, b"dltensor"))
    else:
        raise BufferError("its __dlpack__ gave no DLPack capsule")

    if flags & _IS_COPIED:
        raise BufferError("it exports a copy, and not its own memory")
    if view.device_type not in (_CPU, _CUDA, _CUDA_HOST):
        raise BufferError(f"it is on DLPack's device type {view.device_type}; use a CPU or CUDA")
    if view.bits * view.lanes % 8:
        raise BufferError("its elements are smaller than a byte; view it as uint8")
    dtype = _NAMED.get(view.code) or f"{_FAMILIES.get(view.code, 'packed')}{view.bits}"
    return Export(
        capsule,
        view.data + view.byte_offset,
        dtype if view.lanes == 1 else f"{dtype}_x{view.lanes}",
        view.bits * view.lanes // 8,
        tuple(view.shape[: view.ndim]),
        tuple(view.strides[: view.ndim]) if view.strides else None,
        view.device_id if view.device_type == _CUDA else None,
        not flags & _READ_ONLY,
    )
