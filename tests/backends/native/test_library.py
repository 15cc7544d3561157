import pathlib
import shutil
import subprocess

import numpy as np
import pytest
from support import native
from support.agreement import assert_close
from support.compiling import unoptimized
from support.programs import PROGRAMS, dense

from ntkbatch import stax
from ntkbatch._backends.native import library
from ntkbatch._core import compat

SOURCES = pathlib.Path(__file__).parents[3] / "ntkbatch" / "_backends" / "native" / "src"


@pytest.fixture
def why_not(monkeypatch):
    """Asks as a new process would, without disturbing the library that this one has loaded."""
    monkeypatch.setattr(library, "load", library.load.__wrapped__)
    monkeypatch.delenv("NTKBATCH_NATIVE_LIBRARY", raising=False)
    return lambda: native.obstacle(*PROGRAMS["dense"], "float32")


def test_a_failed_build_is_explained(why_not, monkeypatch, tmp_path):
    monkeypatch.setattr("ntkbatch._backends.native.__path__", [str(tmp_path)])
    assert "not built" in why_not()
    (tmp_path / "build_failure.txt").write_text("the C++ compiler failed\nits output")
    assert "the C++ compiler failed" in why_not()
    assert "Install GCC or Clang" in why_not()


def test_a_damaged_library_is_explained(why_not, monkeypatch, tmp_path):
    monkeypatch.setattr("ntkbatch._backends.native.__path__", [str(tmp_path)])
    (tmp_path / "libntkbatch.so").write_text("not a library")
    assert "does not load" in why_not()


def test_a_library_from_another_version_is_refused(why_not, monkeypatch):
    monkeypatch.setattr(library, "_INTERFACE", -1)
    assert "another version" in why_not()


def test_forcing_an_instruction_set(instruction_sets, monkeypatch):
    vector_bytes = {"avx512": 64, "avx2": 32, "neon": 16, "baseline": 16}
    for name in instruction_sets():
        assert (
            4 * library.lanes(np.dtype("float32"))
            == 8 * library.lanes(np.dtype("float64"))
            == vector_bytes[name]
        )
    monkeypatch.setenv("NTKBATCH_INSTRUCTION_SET", "mmx")
    with pytest.raises(ValueError, match=r"choose from .*baseline"):
        library.lanes(np.dtype("float32"))


@pytest.mark.parametrize("remedy", ["unset", "choose"])
def test_the_remedies_for_an_unknown_instruction_set(remedy, monkeypatch):
    x = np.ones((2, 3), "float32")
    monkeypatch.setenv("NTKBATCH_INSTRUCTION_SET", "mmx")
    with pytest.raises(ValueError, match="Unset it, or choose from") as error:
        native.variances((dense(2.0, 0.0),), x)
    if remedy == "unset":
        monkeypatch.delenv("NTKBATCH_INSTRUCTION_SET")
    else:
        monkeypatch.setenv("NTKBATCH_INSTRUCTION_SET", str(error.value).split()[-1].strip("."))
    assert_close(native.variances((dense(2.0, 0.0),), x), np.full(2, 4.0))


def test_the_remedy_for_sets_that_differ():
    x, program = np.ones((2, 3), "float32"), (dense(2.0, 0.0),)
    for other in (x[:, :2], x.astype("float16")):
        with pytest.raises(ValueError, match="Give both one shape and one dtype"):
            native.kernels(program, x, other, ntk=False)
    assert_close(native.kernels(program, x, x, ntk=False)[0], np.full((2, 2), 4.0))


def test_the_remedy_for_a_network_that_is_declined():
    kernel_fn = stax.serial(stax.Conv(1, (1, 1, 1)), stax.GlobalAvgPool()).kernel_fn
    x = np.ones((2, 2, 2, 2, 1), "float32")
    with pytest.raises(ValueError, match=r'two spatial axes.*Pass backend="auto"'):
        kernel_fn(x, None, "nngp", backend="native")
    with unoptimized():
        assert_close(kernel_fn(x, None, "nngp", backend="auto"), np.ones((2, 2)))


def test_other_precisions_are_refused():
    assert "float16" in native.obstacle(*PROGRAMS["dense"], np.float16)


def test_the_declared_interface_matches_jaxlibs_header():
    compiler = shutil.which("c++")
    if compiler is None:
        pytest.skip("needs a C++ compiler")
    structs = {
        ("Version", "Api_Version"): "extension_start major_version minor_version",
        ("Metadata", "Metadata"): "api_version traits",
        ("MetadataExtension", "Metadata_Extension"): "extension_base.type metadata",
        ("Buffer", "Buffer"): "dtype data rank dims",
        ("CreateError", "Error_Create_Args"): "message errc",
        ("DestroyError", "Error_Destroy_Args"): "error",
        ("Schedule", "ThreadPool_Schedule_Args"): "ctx task data",
        ("GetStream", "Stream_Get_Args"): "ctx stream",
        ("Array", "Array"): "dtype size data",
        ("CallFrame", "CallFrame"): "extension_start api ctx stage args.size rets.size "
        "attrs.size attrs.types attrs.items=attrs.attrs "
        "args.items=args.args rets.items=rets.rets",
        ("Api", "Api"): "create_error=XLA_FFI_Error_Create destroy_error=XLA_FFI_Error_Destroy "
        "get_stream=XLA_FFI_Stream_Get schedule=XLA_FFI_ThreadPool_Schedule",
    }
    constants = {
        "kMajorVersion": "API_MAJOR",
        "kMetadataExtension": "Extension_Metadata",
        "kExecuteStage": "ExecutionStage_EXECUTE",
        "kInvalidArgument": "Error_Code_INVALID_ARGUMENT",
        "kArray": "AttrType_ARRAY",
        "kInt32": "DataType_S32",
        "kFloat32": "DataType_F32",
        "kFloat64": "DataType_F64",
    }
    claims = [f"{declared} == XLA_FFI_{official}" for declared, official in constants.items()]
    for (declared, official), fields in structs.items():
        for names in (field.split("=") for field in fields.split()):
            claims.append(
                f"offsetof({declared}, {names[0]}) == offsetof(XLA_FFI_{official}, {names[-1]})"
            )
    source = (
        '#include "xla_abi.h"\n#include "xla/ffi/api/c_api.h"\nusing namespace ntkbatch::xla;\n'
    )
    source += "".join(f"static_assert({claim});\n" for claim in claims)
    command = [compiler, "-std=c++17", "-fsyntax-only", "-fpermissive", "-xc++", "-"]
    command += [f"-I{SOURCES}", f"-I{compat.ffi.include_dir()}"]
    result = subprocess.run(command, input=source, text=True, capture_output=True, check=False)
    assert result.returncode == 0, result.stderr
