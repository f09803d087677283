"""The build hook that compiles the kernel. If it can't, the install still succeeds, on the general path."""

import importlib
import os
import sys
import sysconfig
from types import ModuleType

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# Only where it has a wheel, since a requirement that can't be met would fail the install.
ZIG = (
    "ziglang>=0.13; sys_platform in 'linux darwin win32' "
    "and platform_machine in 'x86_64 AMD64 aarch64 arm64 ARM64'"
)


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
        try:
            path = builder.build()
        except (builder.BuildError, OSError) as error:
            self.app.display_warning(
                f"batchcli will run more slowly, since its kernel was not built: {error}"
            )
            return
        if version != "editable":
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data.update(pure_python=False, tag=f"py3-none-{platform}")
            build_data["force_include"][path] = f"batchcli/kernel/{os.path.basename(path)}"
