"""Builds each Cython file in madr_stream/_core as one extension."""

import os
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

# No -march=native: the hot loops carry a copy for each instruction set and choose at run time.
FLAGS = ["-O3", "-g0", "-fno-math-errno", "-fno-trapping-math"]
DIRECTIVES = {
    "language_level": 3,
    "boundscheck": False,
    "wraparound": False,
    "cdivision": True,
    "initializedcheck": False,
}

extensions = [
    Extension(f"madr_stream._core.{path.stem}", [str(path)], extra_compile_args=FLAGS)
    for path in sorted(Path("madr_stream/_core").glob("*.pyx"))
]
setup(
    ext_modules=cythonize(extensions, compiler_directives=DIRECTIVES, build_dir="build"),
    options={"build_ext": {"parallel": os.cpu_count()}},
)
