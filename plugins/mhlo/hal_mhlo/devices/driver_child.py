"""Run as a script: prints, as JSON, what IREE does not tell of each Vulkan or CUDA device. A driver may crash it."""

from __future__ import annotations

import ctypes
import json
import sys
from ctypes import byref, c_char, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

_LOADER = {"darwin": "libvulkan.1.dylib"}.get(sys.platform, "libvulkan.so.1")
_INSTANCE_CREATE_INFO = 1
# Places among the 32-bit words of VkPhysicalDeviceFeatures and of VkPhysicalDeviceLimits.
_FEATURES = {"shaderFloat64": 39, "shaderInt64": 40, "shaderInt16": 41}
_LIMITS: dict[str, Any] = {"buffer": 7, "memory": 54, "counts": slice(55, 58), "threads": 58, "sizes": slice(59, 62)}


class _Properties(ctypes.Structure):
    """VkPhysicalDeviceProperties, with room to spare."""

    _fields_ = (
        ("versions_and_ids", c_uint32 * 5),
        ("name", c_char * 256),
        ("cache_uuid", c_char * 16),
        ("padding", c_uint32),
        ("limits", c_uint32 * 256),
    )


def cuda_devices() -> list[dict[str, Any]]:
    """The CUDA devices, in the order of their indices."""
    cuda, count, device, size = ctypes.CDLL("libcuda.so.1"), c_int(), c_int(), c_size_t()
    if status := cuda.cuInit(0) or cuda.cuDeviceGetCount(byref(count)):
        sys.exit(f"NVIDIA's driver gave the error {status}")
    devices = []
    for index in range(count.value):
        failed = cuda.cuDeviceGet(byref(device), index) or cuda.cuDeviceTotalMem_v2(byref(size), device)
        devices.append({"memory": None if failed else size.value})
    return devices


def vulkan_devices() -> list[dict[str, Any]]:
    """The devices come in the loader's order, as IREE's do."""
    vulkan, instance, count = ctypes.CDLL(_LOADER), c_void_p(), c_uint32(64)
    if status := vulkan.vkCreateInstance((c_uint64 * 8)(_INSTANCE_CREATE_INFO), None, byref(instance)):
        sys.exit(f"vkCreateInstance gave {status}")
    handles, devices = (c_void_p * count.value)(), []
    vulkan.vkEnumeratePhysicalDevices(instance, byref(count), handles)
    for handle in map(c_void_p, handles[: count.value]):
        properties, features = _Properties(), (c_uint32 * 55)()
        vulkan.vkGetPhysicalDeviceProperties(handle, byref(properties))
        vulkan.vkGetPhysicalDeviceFeatures(handle, features)
        devices.append(
            {
                "name": properties.name.decode(errors="replace"),
                "features": [name for name, place in _FEATURES.items() if features[place]],
                **{name: properties.limits[place] for name, place in _LIMITS.items()},
            }
        )
    return devices


if __name__ == "__main__":
    print(json.dumps(cuda_devices() if sys.argv[1] == "cuda" else vulkan_devices()))
