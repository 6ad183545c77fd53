"""Builds dnnl_torch._C, which needs neither torch nor its headers.

Each csrc/**/kernels*.cpp is compiled once for every ISA, and every other source once. CXX, CFLAGS, CXXFLAGS and
LDFLAGS are honoured, and MAX_JOBS limits the number of compilers that run at once.
"""

import os
import shlex
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pybind11
from setuptools import Extension, find_namespace_packages, find_packages, setup
from setuptools.command.build_ext import build_ext


class Isa(NamedTuple):
    name: str  # The C++ namespace. Up to its first underscore: the family, and the vector layer in csrc/simd.
    flags: str = ""
    needs: str = ""  # Features, as csrc/base/isa.cpp names them.


# Each ISA includes those before it. Objects are linked in this order, so that an inline function which several of them
# emit (std::min, say) resolves to a copy that all of them can run.
ISAS = {
    "x86_64": [
        Isa("avx2", "-march=haswell -mtune=skylake", "avx2 fma f16c bmi2"),
        Isa("avx512", "-march=skylake-avx512", "avx512f avx512bw avx512dq avx512vl"),
    ],
    "riscv64": [
        Isa("rvv", "-march=rv64gcv", "v"),
        Isa("rvv_zvfh", "-march=rv64gcv_zvfh", "v zvfh"),
        Isa("rvv_zvfbf", "-march=rv64gcv_zvfh_zvfbfmin_zvfbfwma", "v zvfh zvfbfmin zvfbfwma"),
    ],
}

# Contraction is off so that a vector and its tail round alike: kernels ask for a fused multiply-add by name.
# Strict aliasing is off because kernels move elements as integers of the same width.
FLAGS = "-std=c++17 -Icsrc -fPIC -fvisibility=hidden -Wall -Wextra"
FLAGS += " -ffp-contract=off -fno-math-errno -fno-strict-aliasing"
SOURCES = sorted(Path("csrc").rglob("*.cpp"))


def environment(*names: str) -> list[str]:
    return shlex.split(" ".join(os.environ.get(name, "") for name in names))


def isa_flags(isa: Isa) -> list[str]:
    return [*isa.flags.split(), f"-DDT_ISA={isa.name}", f'-DDT_VECTOR_LAYER="simd/{isa.name.partition("_")[0]}.h"']


class Build(build_ext):
    def build_extension(self, ext: Extension) -> None:
        self.cxx = environment("CXX") or shlex.split(sysconfig.get_config_var("CXX"))
        machine = subprocess.check_output([*self.cxx, "-dumpmachine"], text=True).partition("-")[0]
        isas = [Isa("portable"), *filter(self.can_compile, ISAS.get(machine, []))]
        table = ",".join(f'{{"{isa.name}","{isa.needs}"}}' for isa in isas)
        headers = [pybind11.get_include(), sysconfig.get_path("include")]
        common = [*FLAGS.split(), f"-DDT_ISAS={table}", *(f"-isystem{folder}" for folder in headers)]

        kernels = [source for source in SOURCES if source.name.startswith("kernels")]
        # Bindings are slow to optimize, and gain nothing by it.
        jobs = [
            (source, "common", [*common, "-O1" if source.stem in ("bindings", "module") else "-O2"])
            for source in SOURCES
            if source not in kernels
        ]
        for index, isa in enumerate(isas):
            flags = [*common, "-O2", *isa_flags(isa), f"-DDT_ISA_INDEX={index}"]
            jobs += [(source, isa.name, flags) for source in kernels]
        with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS", len(os.sched_getaffinity(0))))) as pool:
            objects = list(pool.map(lambda job: self.compile(*job), jobs))

        library = Path(self.get_ext_fullpath(ext.name))
        library.parent.mkdir(parents=True, exist_ok=True)
        # GNU's OpenMP runtime, whatever the compiler: it is the one whose threads PyTorch uses.
        libraries = ["-l:libgomp.so.1", "-pthread", *environment("CFLAGS", "CXXFLAGS", "LDFLAGS")]
        subprocess.check_call([*self.cxx, "-shared", *objects, *libraries, "-o", library])

    def can_compile(self, isa: Isa) -> bool:
        """RISC-V's intrinsics came one release at a time: vectors with GCC 14, and bfloat16 with GCC 15."""
        if not isa.name.startswith("rvv"):
            return True
        command = [*self.cxx, *FLAGS.split(), *isa_flags(isa), "-fsyntax-only", "-xc++", "csrc/simd/simd.h"]
        if failed := subprocess.run(command, capture_output=True).returncode:
            self.warn(f"leaving out the {isa.name} kernels, which {shlex.join(self.cxx)} cannot compile")
        return not failed

    def compile(self, source: Path, folder: str, flags: list[str]) -> Path:
        """Compile `source`, unless neither the command nor any file that it read has changed."""
        output = Path(self.build_temp, folder, source).with_suffix(".o")
        inputs, record = output.with_suffix(".d"), output.with_suffix(".command")
        command = [*self.cxx, *flags, *environment("CPPFLAGS", "CFLAGS", "CXXFLAGS")]
        command += ["-MMD", "-MF", str(inputs), "-c", str(source), "-o", str(output)]
        if not self.force and output.exists() and record.exists() and record.read_text() == shlex.join(command):
            read = map(Path, inputs.read_text().partition(": ")[2].replace("\\\n", " ").split())
            if all(path.exists() and path.stat().st_mtime < output.stat().st_mtime for path in read):
                return output
        output.parent.mkdir(parents=True, exist_ok=True)
        record.unlink(missing_ok=True)
        subprocess.check_call(command)
        record.write_text(shlex.join(command))
        return output


TRITON_FOLDERS = find_namespace_packages(include=["triton_kernels*"], exclude=["*__pycache__"])

setup(
    packages=[*find_packages(include=["dnnl_torch*"]), *(f"dnnl_torch.{name}" for name in TRITON_FOLDERS)],
    package_dir={"dnnl_torch": "dnnl_torch", "dnnl_torch.triton_kernels": "triton_kernels"},
    package_data={"dnnl_torch": ["py.typed"]},
    include_package_data=False,
    ext_modules=[Extension("dnnl_torch._C", [str(source) for source in SOURCES])],
    cmdclass={"build_ext": Build},
)
