"""The runtime's structs, as CUDA 13 lays them out. The fields keep CUDA's names."""

from __future__ import annotations

from ctypes import POINTER, Structure, Union, c_float, c_int, c_size_t, c_uint, c_uint64
from typing import Any

from ricci.ptx.image import Dims


def fields(**groups: Any) -> tuple[tuple[str, Any], ...]:
    return tuple(groups.items())


class ByValue(Structure):
    """A struct that calls take by value. They take every other kind through a pointer."""


class Dim3(ByValue):
    _fields_ = fields(x=c_uint, y=c_uint, z=c_uint)

    @property
    def dims(self) -> Dims:
        return self.x, self.y, self.z


class Extent(ByValue):
    _fields_ = fields(width=c_size_t, height=c_size_t, depth=c_size_t)


class Pos(ByValue):
    _fields_ = fields(x=c_size_t, y=c_size_t, z=c_size_t)


class PitchedPtr(ByValue):
    _fields_ = fields(ptr=c_size_t, pitch=c_size_t, xsize=c_size_t, ysize=c_size_t)


class MemLocation(ByValue):
    _fields_ = fields(type=c_int, id=c_int)


class PointerAttributes(Structure):
    _fields_ = fields(type=c_int, device=c_int, devicePointer=c_size_t, hostPointer=c_size_t)


class FuncAttributes(Structure):
    _fields_ = fields(
        sharedSizeBytes=c_size_t,
        constSizeBytes=c_size_t,
        localSizeBytes=c_size_t,
        maxThreadsPerBlock=c_int,
        numRegs=c_int,
        ptxVersion=c_int,
        binaryVersion=c_int,
        cacheModeCA=c_int,
        settable=c_int * 8,  # the values of cudaFuncAttribute from 8 on, in another order at the end
    )


class LaunchEvent(Structure):
    _fields_ = fields(event=c_size_t, flags=c_int)


class LaunchAttributeValue(Union):
    _fields_ = fields(pad=c_uint64 * 8, number=c_int, clusterDim=Dim3, event=LaunchEvent)


class LaunchAttribute(Structure):
    _fields_ = fields(id=c_int, val=LaunchAttributeValue)


class LaunchConfig(Structure):
    _fields_ = fields(
        gridDim=Dim3,
        blockDim=Dim3,
        dynamicSmemBytes=c_size_t,
        stream=c_size_t,
        attrs=POINTER(LaunchAttribute),
        numAttrs=c_uint,
    )


class Memcpy3DParms(Structure):
    _fields_ = fields(
        srcArray=c_size_t,
        srcPos=Pos,
        srcPtr=PitchedPtr,
        dstArray=c_size_t,
        dstPos=Pos,
        dstPtr=PitchedPtr,
        extent=Extent,
        kind=c_int,
    )


class MemsetParams(Structure):
    _fields_ = fields(dst=c_size_t, pitch=c_size_t, value=c_uint, elementSize=c_uint, width=c_size_t, height=c_size_t)


class KernelNodeParams(Structure):
    _fields_ = fields(
        func=c_size_t, gridDim=Dim3, blockDim=Dim3, sharedMemBytes=c_uint, kernelParams=c_size_t, extra=c_size_t
    )


class HostNodeParams(Structure):
    _fields_ = fields(fn=c_size_t, userData=c_size_t)


class MemAllocNodeParams(Structure):
    _fields_ = fields(
        poolProps=c_uint64 * 11, accessDescs=c_size_t, accessDescCount=c_size_t, bytesize=c_size_t, dptr=c_size_t
    )


class GraphNodeParams(Structure):
    _fields_ = fields(type=c_int, reserved=c_int * 3, union=c_uint64 * 29)


class GraphExecUpdateResultInfo(Structure):
    _fields_ = fields(result=c_int, errorNode=c_size_t, errorFromNode=c_size_t)


class GraphInstantiateParams(Structure):
    _fields_ = fields(flags=c_uint64, uploadStream=c_size_t, errNode_out=c_size_t, result_out=c_int)


class ChannelFormatDesc(Structure):
    _fields_ = fields(x=c_int, y=c_int, z=c_int, w=c_int, f=c_int)


class ResourceDesc(Structure):
    """Each member of CUDA's union is a prefix of these. `sizes` is the bytes, or the width, height and pitch."""

    _fields_ = fields(resType=c_int, pointer=c_size_t, desc=ChannelFormatDesc, sizes=c_size_t * 3)


class TextureDesc(Structure):
    _fields_ = fields(
        addressMode=c_int * 3,
        filterMode=c_int,
        readMode=c_int,
        sRGB=c_int,
        borderColor=c_uint * 4,  # the bits of floats, or integers
        normalizedCoords=c_int,
        maxAnisotropy=c_uint,
        mipmapFilterMode=c_int,
        mipmapLevelBias=c_float,
        minMipmapLevelClamp=c_float,
        maxMipmapLevelClamp=c_float,
        disableTrilinearOptimization=c_int,
        seamlessCubemap=c_int,
    )


class FatbinWrapper(Structure):
    _fields_ = fields(magic=c_int, version=c_int, data=c_size_t)
