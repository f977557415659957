"""Build the engine into the checkout's package: `python -m tools.build_engine [--required]`.

Cargo decides whether anything has changed. Unless the engine is required, failing to build it is no error.
"""

import filecmp
import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# Every environment shares one build for the stable ABI, but for free-threaded Python, which has none.
if sysconfig.get_config_var("Py_GIL_DISABLED"):
    MODULE = ROOT / "warmfs" / f"_engine{sysconfig.get_config_var('EXT_SUFFIX')}"
    SETTINGS = {"PYO3_BUILD_EXTENSION_MODULE": "1", "PYO3_PYTHON": sys.executable}
else:
    MODULE = ROOT / "warmfs" / "_engine.abi3.so"
    SETTINGS = {"PYO3_BUILD_EXTENSION_MODULE": "1", "PYO3_NO_PYTHON": "1"}


def compile_library() -> Path | None:
    command = ["cargo", "rustc", "--release", "--lib", "--features=python", "--crate-type=cdylib"]
    command += ["--locked", "--quiet", "--message-format=json-render-diagnostics"]
    if sys.platform == "darwin":
        command += ["--", "-Clink-arg=-undefined", "-Clink-arg=dynamic_lookup"]
    build = subprocess.run(command, cwd=ROOT / "engine", env=os.environ | SETTINGS, stdout=subprocess.PIPE)
    if build.returncode:
        return None
    messages = map(json.loads, build.stdout.splitlines())
    return Path([message for message in messages if "filenames" in message][-1]["filenames"][0])


def install(library: Path) -> None:
    """By renaming, since a process that has the old module loaded would crash if it were overwritten."""
    if not (MODULE.exists() and filecmp.cmp(library, MODULE, shallow=False)):
        fresh = MODULE.with_name(f"_engine.{os.getpid()}.so")
        shutil.copy(library, fresh)
        fresh.replace(MODULE)
    # Python would prefer what an editable install has once built.
    if (shadow := MODULE.with_name(f"_engine{sysconfig.get_config_var('EXT_SUFFIX')}")) != MODULE:
        shadow.unlink(missing_ok=True)


def main() -> int:
    if not shutil.which("cargo"):
        reason = "there is no cargo (see https://rustup.rs)"
    else:
        if not MODULE.exists():
            print("Building the engine, which takes a minute or two the first time.", file=sys.stderr)
        if library := compile_library():
            install(library)
            return 0
        # One from older sources would be tested in the place of these.
        MODULE.unlink(missing_ok=True)
        reason = "cargo failed"
    if "--required" in sys.argv:
        print(f"Could not build the engine: {reason}.", file=sys.stderr)
        return 1
    fallback = "the one built earlier" if MODULE.exists() else "the slower transport, on requests"
    print(f"Could not build the engine: {reason}. Going on with {fallback}.", file=sys.stderr)
    return 0


if __name__ == "__main__":
    sys.exit(main())
