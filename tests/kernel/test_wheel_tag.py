"""The wheel's tag says what the kernel was compiled for."""

import runpy
import struct
import subprocess
import sysconfig
from pathlib import Path

import pytest

from batchcli.kernel import build

pytest.importorskip("hatchling")
pytest.importorskip("ziglang")
platform_tag = runpy.run_path(str(Path(__file__).parents[2] / "hatch_build.py"))["platform_tag"]


def compile_for(target):
    Path("one.c").write_text("int one(void) { return 1; }")
    subprocess.run([*build.zig_compiler(target), "-shared", "-nostdlib", "one.c", "-o", target], check=True)
    return target


@pytest.mark.parametrize(
    ("target", "tag"),
    [
        ("aarch64-macos.14.5", "macosx_14_0_arm64"),
        ("x86_64-macos.10.15", "macosx_10_15_x86_64"),
        ("x86_64-macos.10.13", "macosx_10_13_x86_64"),
    ],
)
def test_a_mac_tag_does_not_come_from_python(target, tag, monkeypatch):
    monkeypatch.setattr(sysconfig, "get_platform", lambda: "macosx-10.9-universal2")
    assert platform_tag(compile_for(target)) == tag


def test_only_a_library_for_both_processors_is_universal():
    intel, arm = (
        Path(compile_for(name)).read_bytes() for name in ("x86_64-macos.10.15", "aarch64-macos.11.0")
    )
    header = struct.pack(">2I", 0xCAFEBABE, 2)
    header += struct.pack(">5I", 0x01000007, 3, 48, len(intel), 0)
    header += struct.pack(">5I", 0x0100000C, 0, 48 + len(intel), len(arm), 0)
    Path("both").write_bytes(header + intel + arm)
    assert platform_tag("both") == "macosx_11_0_universal2"


def test_other_systems_keep_pythons_platform(monkeypatch):
    monkeypatch.setattr(sysconfig, "get_platform", lambda: "linux-x86_64")
    assert platform_tag(compile_for("x86_64-linux-none")) == "linux_x86_64"
