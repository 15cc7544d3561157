"""The checks of `.ci/packages`. The first argument names one, and the rest are its own."""

import logging
import pathlib
import re
import subprocess
import sys
import tarfile
import zipfile


def archives(root, sdist, wheel):
    """The sdist holds the sources and the manual, the wheel the package, and neither more."""
    shipped = ["CMakeLists.txt", "README.md", "docs", "ntkbatch", "pyproject.toml"]
    command = ["git", "-C", root, "ls-files", "--cached", "--others", "--exclude-standard"]
    sources = set(subprocess.check_output([*command, *shipped], text=True).splitlines())
    with tarfile.open(sdist) as archive:
        contents = {member.name.partition("/")[2] for member in archive if member.isfile()}
    assert contents == {*sources, "PKG-INFO"}, contents ^ sources

    assert "manylinux_2_17" in pathlib.Path(wheel).name, wheel
    package = {name for name in sources if name.startswith("ntkbatch/")}
    with zipfile.ZipFile(wheel) as archive:
        contents = {name for name in archive.namelist() if ".dist-info/" not in name}
    expected = {*package, "ntkbatch/py.typed", "ntkbatch/_backends/native/libntkbatch.so"}
    assert {name for name in contents if not name.endswith("/")} == expected, contents ^ expected


def installed(backend):
    """The installed package computes on `backend`, and speaks only if that is not native."""
    import jax
    import numpy as np

    import ntkbatch as nb
    from ntkbatch import stax

    assert pathlib.Path(nb.__file__).is_relative_to(sys.prefix), nb.__file__
    _check_includes(pathlib.Path(nb.__file__).parent / "_backends/cuda/src/kernels.cu")
    said = []
    logging.lastResort.emit = lambda record: said.append(record.getMessage())
    batched = nb.batch(stax.serial(stax.Dense(1), stax.Relu(), stax.Dense(1)).kernel_fn, 2)
    x = np.eye(3)
    assert batched.plan(x, x[:2], "nngp").backend == backend
    # Orthogonal inputs with |x|^2 / d = 1/3: the NTK is 1/3 at angle 0 and 1/(6 pi) at pi/2.
    assert np.allclose(batched(x, None, "ntk"), np.where(x, 1 / 3, 1 / (6 * np.pi)))
    assert ["no working C++17 compiler" in text for text in said] == [True] * (backend == "xla")
    print(f"jax {jax.__version__}, {backend}", *said, sep="\n")


def _check_includes(source):
    """NVRTC reads this file, and those that it includes, on the user's machine."""
    seen, waiting = set(), {source}
    while waiting:
        seen.add(path := waiting.pop())
        names = re.findall(r'^#include "(.+)"', path.read_text(), re.MULTILINE)
        waiting |= {(path.parent / name).resolve() for name in names} - seen


def import_time():
    """Prints the time that importing adds to that of jax."""
    script = "import jax, time; t = time.time(); import ntkbatch; print(time.time() - t)"
    times = [float(subprocess.check_output([sys.executable, "-I", "-c", script])) for _ in range(3)]
    print(f"Importing takes {min(times):.2f} s after jax.")


if __name__ == "__main__":
    {check.__name__: check for check in (archives, installed, import_time)}[sys.argv[1]](
        *sys.argv[2:]
    )
