"""The C extensions. All other settings are in pyproject.toml, which cannot vary by interpreter."""

import sysconfig
from glob import glob

from setuptools import Extension, setup

# With the stable ABI, one wheel serves Python 3.11 and later. Free-threaded Python lacks it.
STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")
# A function outside the limited API is undeclared, which older compilers only warn of.
FLAGS = ["-O3", "-std=gnu11", "-fvisibility=hidden", "-Werror=implicit-function-declaration"]


def extension(folder: str, flags: list[str], libraries: list[str]) -> Extension:
    return Extension(
        f"{folder.replace('/', '.')}._native",
        sources=sorted(glob(f"{folder}/csrc/*.c")),
        depends=sorted(glob(f"{folder}/csrc/*.h")),
        libraries=libraries,
        extra_compile_args=flags,
        define_macros=[("Py_LIMITED_API", "0x030B0000")] if STABLE_ABI else [],
        py_limited_api=STABLE_ABI,
        # Without a compiler the reference engine takes over, and without libjpeg-turbo, Pillow.
        optional=True,
    )


setup(
    ext_modules=[
        extension("torchrec_io/codec", FLAGS, []),
        # Fused multiply-adds would round the resize's weights in another way.
        extension("torchrec_io/codec/images", [*FLAGS, "-ffp-contract=off"], ["jpeg", "m"]),
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if STABLE_ABI else {},
)
