"""Adds the licences of a wheel's bundled libraries to its .dist-info/licenses/bundled directory.

They are the copyright files of the Debian packages that provide libraries of the same names.
"""

import re
import shutil
import subprocess
import sys
from pathlib import Path

from auditwheel.wheeltools import InWheel

COMMON_LICENCES = Path("/usr/share/common-licenses")
HEADER_ONLY_PACKAGES = ["librandom123-dev"]


def query_packages(*arguments: str) -> str:
    if not shutil.which("dpkg-query"):
        return ""
    return subprocess.run(["dpkg-query", *arguments], capture_output=True, text=True, check=False).stdout


def get_soname(path: str) -> str:
    """Drop auditwheel's hash, and the minor version: a compiler outside Debian has its own runtime libraries."""
    return re.sub(r"-[0-9a-f]{8}(?=[.-])|(?<=\.so\.)(\d+).*", r"\1", Path(path).name)


def find_packages(libraries: list[str]) -> dict[str, str | None]:
    listing = query_packages("--search", *(f"*/{get_soname(name)}*" for name in libraries))
    owners = {get_soname(path): owner for owner, path in re.findall(r"^([\w.+-]+)[:,].* (/.*)", listing, re.MULTILINE)}
    return {name: owners.get(get_soname(name)) for name in libraries}


def copy_licences(libraries: list[str], directory: Path) -> None:
    packages = find_packages(libraries) | {f"({name})": name for name in HEADER_ONLY_PACKAGES}
    index = ["Each bundled library, the Debian package of a library of that name, and that package's source.", ""]
    listing = query_packages("--show", "--showformat=${Package} ${source:Package} ${source:Version}\n")
    sources = dict(line.split(" ", 1) for line in listing.splitlines())
    directory.mkdir(parents=True)
    for library, package in packages.items():
        copyright_file = Path(f"/usr/share/doc/{package}/copyright")
        if package not in sources or not copyright_file.exists():
            print(f"warning: add the licence of {library} before you distribute this wheel", file=sys.stderr)
            index.append(f"{library} (no licence was found)")
            continue
        text = copyright_file.read_bytes()
        (directory / f"{package}.txt").write_bytes(text)
        for name in re.findall(rb"common-licenses/([\w.+-]*\w)", text):  # Debian refers to these, and omits them.
            if (COMMON_LICENCES / name.decode()).is_file():
                shutil.copyfile(COMMON_LICENCES / name.decode(), directory / name.decode())
        index.append(f"{library} {package} {sources[package]}")
    (directory / "INDEX.txt").write_text("\n".join(index) + "\n", encoding="utf-8")


def add_licences(wheel: Path, output_path: Path) -> None:
    """InWheel unpacks the wheel, and on exit rewrites its RECORD and packs it as `output_path`."""
    editor = InWheel(wheel, output_path)
    editor.zip_compression_level = 1
    with editor as root:
        (metadata_directory,) = root.glob("*.dist-info")
        libraries = sorted(path.name for path in root.glob("*.libs/*"))
        directory = metadata_directory / "licenses" / "bundled"
        copy_licences(libraries, directory)
        fields = "".join(f"License-File: bundled/{path.name}\n" for path in sorted(directory.iterdir()))
        metadata = metadata_directory / "METADATA"
        text = metadata.read_text(encoding="utf-8")
        metadata.write_text(text.replace("License-File:", fields + "License-File:", 1), encoding="utf-8")
