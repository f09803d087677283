"""The build hook that compiles the kernel. If it can't, the install still succeeds, on the general path."""

import importlib
import os
import struct
import sys
import sysconfig
from types import ModuleType

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# Only where it has a wheel, since a requirement that can't be met would fail the install.
ZIG = (
    "ziglang>=0.13; sys_platform in 'linux darwin win32' "
    "and platform_machine in 'x86_64 AMD64 aarch64 arm64 ARM64'"
)

_MAC_PROCESSORS = {0x01000007: "x86_64", 0x0100000C: "arm64"}
_FAT_MAGIC = b"\xca\xfe\xba\xbe"
_MACH_O_MAGIC = b"\xcf\xfa\xed\xfe"
_MACH_O_HEADER_BYTES = 32
# Where the oldest macOS is stated, in the load commands LC_VERSION_MIN_MACOSX and LC_BUILD_VERSION.
_VERSION_OFFSETS = {0x24: 8, 0x32: 12}


def platform_tag(library_path: str) -> str:
    """Return the wheel's platform. On macOS, Python may be built for more processors and versions than the kernel."""
    with open(library_path, "rb") as file:
        library = file.read()
    if library.startswith(_FAT_MAGIC):
        (count,) = struct.unpack_from(">I", library, 4)
        starts = [struct.unpack_from(">I", library, 16 + 20 * nth)[0] for nth in range(count)]
    elif library.startswith(_MACH_O_MAGIC):
        starts = [0]
    else:
        return sysconfig.get_platform().replace("-", "_").replace(".", "_")
    versions = dict(_read_mac_target(library[start:]) for start in starts)
    processor = "universal2" if len(versions) > 1 else next(iter(versions))
    major, minor = max(versions.values())
    # From macOS 11 on, pip knows only the major version.
    return f"macosx_{major}_{minor if major < 11 else 0}_{processor}"


def _read_mac_target(library: bytes) -> tuple[str, tuple[int, int]]:
    """Return the processor and the oldest macOS that a Mach-O library runs on."""
    processor, _, _, command_count = struct.unpack_from("<4I", library, 4)
    position = _MACH_O_HEADER_BYTES
    for _ in range(command_count):
        command, size = struct.unpack_from("<2I", library, position)
        if command in _VERSION_OFFSETS:
            _, minor, major = struct.unpack_from("<BBH", library, position + _VERSION_OFFSETS[command])
            return _MAC_PROCESSORS[processor], (major, minor)
        position += size
    raise ValueError("the kernel does not say which macOS it needs")


def _builder() -> ModuleType:
    """`batchcli.kernel.build` without the package above it, whose requirements are not installed yet."""
    package = sys.modules["kernel"] = ModuleType("kernel")
    package.__path__ = [os.path.join(os.path.dirname(__file__), "batchcli", "kernel")]
    return importlib.import_module("kernel.build")


class KernelHook(BuildHookInterface):
    def dependencies(self):
        return [] if _builder().machine_compiler() else [ZIG]

    def initialize(self, version, build_data):
        builder = _builder()
        # Otherwise Apple's compiler builds for this very macOS, such as 14.5, which no tag can express.
        os.environ.setdefault("MACOSX_DEPLOYMENT_TARGET", "11.0")
        try:
            path = builder.build()
        except (builder.BuildError, OSError) as error:
            self.app.display_warning(
                f"batchcli will run more slowly, since its kernel was not built: {error}"
            )
            return
        if version != "editable":
            build_data.update(pure_python=False, tag=f"py3-none-{platform_tag(path)}")
            build_data["force_include"][path] = f"batchcli/kernel/{os.path.basename(path)}"
