"""Build the wheel, and run the main job from it: outside the checkout, with the base dependencies alone.

Nothing is downloaded. The new environment links to the distributions of the one that runs this script.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
import venv
import zipfile
from collections.abc import Iterable
from importlib.metadata import Distribution, distribution
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet"]


def built_wheel(folder: Path) -> Path:
    subprocess.run([*PIP, "wheel", "--no-deps", "--no-build-isolation", "-w", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


def check_files(wheel: Path) -> None:
    listing = subprocess.check_output(["git", "ls-files", "placer"], cwd=ROOT, text=True)
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    if packed != (tracked := set(listing.splitlines())):
        sys.exit(f"Only in git: {sorted(tracked - packed)}\nOnly in the wheel: {sorted(packed - tracked)}")


def needed_by(requirements: Iterable[str]) -> list[Distribution]:
    """The installed distributions that meet the requirements, and theirs in turn."""
    found: dict[tuple[str, str], Distribution] = {}
    waiting = [(Requirement(text), "") for text in requirements]
    while waiting:
        requirement, asked_with = waiting.pop()
        if requirement.marker is None or requirement.marker.evaluate({"extra": asked_with}):
            installed = distribution(requirement.name)
            for extra in ("", *requirement.extras):
                if found.setdefault((installed.name, extra), installed) is installed:
                    waiting += [(Requirement(text), extra) for text in installed.requires or ()]
    return list(found.values())


def link_base_dependencies(packages: Path) -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for installed in needed_by(project["dependencies"]):
        for name in {file.parts[0] for file in installed.files or ()} - {"..", "__pycache__"}:
            if not (packages / name).is_symlink():
                (packages / name).symlink_to(str(installed.locate_file(name)))


def copy_compiled_code(packages: Path) -> None:
    """What the tests have compiled already. The cache checks for itself that the sources are the same."""
    for file in ROOT.glob("placer/**/__pycache__/*.nbc"):
        copy = packages / file.relative_to(ROOT)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)


def check(folder: Path) -> None:
    wheel = built_wheel(folder)
    check_files(wheel)
    venv.create(folder / "venv", symlinks=True)
    python = folder / "venv" / "bin" / "python"
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder / "venv")}))
    subprocess.run([*PIP, "--python", python, "install", "--no-deps", "--no-compile", wheel], check=True)
    link_base_dependencies(packages)
    copy_compiled_code(packages)
    job = shutil.copy(ROOT / ".ci" / "main_job.py", folder)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run([python, job], cwd=folder, env=environment, check=True)
    print(f"{wheel.name} holds every file, and runs with the base dependencies alone.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="placer-wheel-") as scratch:
        check(Path(scratch))
