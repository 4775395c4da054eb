"""The matrix. Run a cell with ``make ci CELL=NAME``; docs/ci.md says what each one shows.

Most cells use the environment that nox itself is in. Those about versions make their own.
"""

import importlib.util
import os
import platform
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import nox

ROOT = Path(__file__).parents[1]
TOOLS = ROOT / "ci" / ".nox" / f"tools-{sys.implementation.cache_tag}"
VENDORS = ("cuda", "rocm", "xpu")
INTEL_TRITON = "triton-xpu==3.3.0b1"  # the newest on PyPI
USE_IT = """
import torch
import portable_fusions as pf
assert "site-packages" in pf.__file__
twice = torch.compile(lambda x: x + x, backend="portable_fusions")
assert twice(torch.ones(1)) == pf.fuse(lambda x: x + x)(torch.ones(1)) == 2
model, x = torch.nn.Sequential(torch.nn.LayerNorm(64), torch.nn.SiLU()), torch.randn(32, 64)
assert pf.compare(pf.patch(model), x).identical
assert pf.report(model).to_dict()["status"] != "not_patched"
"""
WORKERS = ("-n", os.environ.get("WORKERS", "2"), "--dist=worksteal")

nox.options.default_venv_backend = "venv"
nox.options.sessions = ["lint", "interpreter-quick", "compile-quick"]


def run(session: nox.Session, module: str, *arguments: str | Path, **variables: str) -> None:
    python = "python" if session.venv_backend != "none" else sys.executable
    with session.chdir(ROOT):
        session.run(python, "-m", module, *arguments, env=variables)


def suite(session: nox.Session, *arguments: str, **variables: str) -> None:
    run(session, "pytest", *WORKERS, *arguments, *session.posargs, **variables)


def native(session: nox.Session, vendor: str, *arguments: str, **variables: str) -> None:
    suite(session, "ci/native", f"--vendor={vendor}", "-m", "not opencl", *arguments, **variables)


def tool(session: nox.Session, name: str, *requirements: str) -> Path:
    """A folder of packages, apart from the environment: Intel's Triton has the other one's name."""
    folder = TOOLS / name
    if not (folder / "done").exists():
        shutil.rmtree(folder, ignore_errors=True)
        run(session, "pip", "install", "-q", "--no-compile", "--target", folder, *requirements)
        (folder / "done").touch()
    return folder


def intel(session: nox.Session, *, needs_ocloc: bool) -> dict[str, str]:
    """The variables under which Python finds Intel's Triton and, if it can be had, ocloc."""
    variables = {"PYTHONPATH": str(tool(session, "triton-xpu", INTEL_TRITON, "setuptools"))}
    ocloc = Path(os.environ.get("OCLOC") or TOOLS / "ocloc" / "ocloc")
    if not ocloc.exists() and "OCLOC" not in os.environ:
        codes = [0] if needs_ocloc else range(256)
        script = ROOT / "ci" / "fetch_ocloc.sh"
        session.run("sh", script, ocloc.parent, external=True, success_codes=codes)
    if ocloc.exists():
        return {**variables, "OCLOC": str(ocloc.absolute())}
    (session.error if needs_ocloc else session.warn)(f"no {ocloc}, so no Intel machine code")
    return variables


@nox.session(python=False)
def lint(session: nox.Session) -> None:
    """Style, types and layers."""
    run(session, "ruff", "check", ".")
    run(session, "ruff", "format", "--check", ".")
    run(session, "mypy")
    with session.chdir(ROOT):
        session.run(Path(sys.executable).with_name("lint-imports"))


@nox.session(python=False)
def workflows(session: nox.Session) -> None:
    """The GitHub workflows. Needs actionlint on the PATH."""
    with session.chdir(ROOT):
        session.run("actionlint")


@nox.session(python=False)
def interpreter(session: nox.Session) -> None:
    """The test suite, with the kernels in Triton's interpreter."""
    interpreted(session)


@nox.session(python=False, name="interpreter-quick")
def interpreter_quick(session: nox.Session) -> None:
    """The same without its slowest tests."""
    interpreted(session, "-m", "not thorough")


def interpreted(session: nox.Session, *arguments: str) -> None:
    if sys.platform != "linux" and not importlib.util.find_spec("triton"):
        session.warn("no Triton for this system, so the kernels' tests are skipped")
        suite(session, *arguments)
    else:
        suite(session, *arguments, TEST_ON="interpreter")


@nox.session(python=False, name="compile-quick")
def compile_quick(session: nox.Session) -> None:
    """Machine code for one GPU of each vendor, in bf16."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        session.skip("the compilers need Linux on x86-64")
    native(session, "cuda", "--vendor=rocm", "--quick")
    if sys.version_info < (3, 13):
        native(session, "xpu", "--quick", **intel(session, needs_ocloc=False))
    else:
        session.warn(f"nothing is compiled for Intel: {INTEL_TRITON} needs Python 3.12 or earlier")


@nox.session(python=False, name="compile-census")
def compile_census(session: nox.Session) -> None:
    """Machine code of each kernel of the census's models, for AMD's and Intel's GPUs."""
    with tempfile.TemporaryDirectory() as folder:
        launches = f"{folder}/launches.pickle"
        run(session, "ci.native.census", launches)
        options = f"--launches={launches}", "-k", "test_census"
        native(session, "rocm", *options)
        native(session, "xpu", *options, **intel(session, needs_ocloc=True))


def add_cells_of(vendor: str) -> None:
    @nox.session(python=False, name=f"compile-{vendor}")
    def compile_all(session: nox.Session) -> None:
        """Machine code of every kernel, for each of the vendor's GPUs."""
        native(session, vendor, **intel(session, needs_ocloc=True) if vendor == "xpu" else {})

    @nox.session(python=False, name=f"hardware-{vendor}")
    def hardware(session: nox.Session) -> None:
        """On the vendor's GPU: write its record, and run the test suite."""
        run(session, "ci.hardware", vendor)
        run(session, "ci.support_table")
        suite(session, TEST_ON=vendor)


for each in VENDORS:
    add_cells_of(each)


@nox.session(python=False)
def campaign(session: nox.Session) -> None:
    """The property tests at length, on the first GPU."""
    suite(session, "tests/properties", CASES=os.environ.get("CASES", "14000"))


@nox.session(python=False)
def sanitizer(session: nox.Session) -> None:
    """The property tests under NVIDIA's compute-sanitizer, with one allocation to each tensor."""
    variables = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "TEST_ON": "cuda", "CASES": "500"}
    with session.chdir(ROOT):
        session.run(
            *("compute-sanitizer", f"--tool={os.environ.get('TOOL', 'memcheck')}"),
            *("--error-exitcode=1", "--kernel-name-exclude=kns=at::,kns=cub::"),
            # In one process: with many workers under it, the sanitizer does not get started.
            *(sys.executable, "-m", "pytest", "tests/properties", *session.posargs),
            env=variables,
        )


@nox.session
def package(session: nox.Session) -> None:
    """Install what is committed, as a user would, and use it outside the checkout."""
    session.install(*shlex.split(os.environ.get("TORCH") or "torch"))
    with tempfile.TemporaryDirectory() as folder, session.chdir(folder):
        repository = "git+" + ROOT.as_uri().replace("://", "://localhost")  # older pips need a host
        session.run("python", "-m", "pip", "wheel", "-q", "--no-deps", repository)
        session.install(next(Path(folder).glob("*.whl")).name)
        session.run("portable-fusions", "info")
        session.run("python", "-c", USE_IT)
        session.run("python", "-m", "pip", "uninstall", "-y", "portable-fusions")
        session.install(f"portable-fusions[models] @ {repository}")
        session.run("python", "-c", USE_IT)
        session.run("portable-fusions", "compare", "flux2-tiny", "--lora=4", "--save-images=.")
        session.run("portable-fusions", "compare", "llama-tiny")


@nox.session(python=False)
def opencl(session: nox.Session) -> None:
    """Intel's SPIR-V, run on the CPU against eager."""
    runtime = TOOLS / "opencl"
    if not (runtime / "intel.icd").exists():
        packages = (
            "intel-opencl-rt",
            "intel-cmplr-lib-rt",
        )  # the first does not ask for the second
        run(session, "pip", "install", "-q", "--ignore-installed", "--prefix", runtime, *packages)
        (runtime / "intel.icd").write_text(f"{runtime / 'lib' / 'libintelocl.so'}\n")
    paths = tool(session, "triton-xpu", INTEL_TRITON, "setuptools"), tool(session, "cl", "pyopencl")
    suite(
        session,
        *("ci/native", "--vendor=xpu", "-m", "opencl"),
        PYTHONPATH=os.pathsep.join(map(str, paths)),
        OCL_ICD_VENDORS=str(runtime),
        LD_LIBRARY_PATH=str(runtime / "lib"),
    )


@nox.session(name="no-triton")
def no_triton(session: nox.Session) -> None:
    """The test suite where Triton is not installed."""
    session.install(*shlex.split(os.environ.get("TORCH") or "torch"))
    session.install("-e", f"{ROOT}[dev]")
    run(session, "pip", "uninstall", "-y", "triton")
    session.run("python", "-c", "import importlib.util as u; assert not u.find_spec('triton')")
    suite(session)


@nox.session
def ipex(session: nox.Session) -> None:
    """The oldest torch, with IPEX imported."""
    session.install("-e", f"{ROOT}[dev,ipex]", "torchao==0.13.*")  # newer ones need a newer torch
    suite(session, TEST_ON="interpreter", TEST_WITH_IPEX="1")


@nox.session
def newest(session: nox.Session) -> None:
    """The newest torch and Triton."""
    session.install("--upgrade", "torch", "-e", f"{ROOT}[dev]")
    session.install("--upgrade", "triton")
    run(session, "portable_fusions", "verify", "--device=cpu")  # prints the versions
    suite(session, TEST_ON="interpreter")
    native(session, "cuda", "--vendor=rocm", "--quick")
