"""Usage, output and installation."""

import csv
import hashlib
import json
import os
import re
import resource
import signal
import subprocess

import numpy as np
import pytest
from problems import BUILD, ROOT, make_blur_problem, skip_if_sanitized


def test_the_files_hold_the_result(varinv):
    result = varinv.solve(*make_blur_problem(), grid="0:1:40", out="a/b")
    solution, fit = (
        np.genfromtxt(varinv.directory / "a/b" / name, delimiter=",", names=True)
        for name in ("solution.csv", "fit.csv")
    )
    assert all(np.array_equal(solution[name], result[name]) for name in ("x", "mean", "sd", "lower", "upper"))
    assert solution["width"].sum() == pytest.approx(1)
    assert np.array_equal(fit["residual"], make_blur_problem()[1] - result.fitted)
    record = json.loads((varinv.directory / "a/b/summary.json").read_text())
    assert record["mean"] == result["mean"] and "--grid=0:1:40" in record["command"] and record["command"][1] == "solve"
    assert record["version"] in varinv.run("--version").stdout
    assert record["inputs"][0]["sha256"] == hashlib.sha256((varinv.directory / "d.npy").read_bytes()).hexdigest()
    assert (
        varinv.run("solve", "d.npy", matrix="matrix.npy", grid="0:1:40", csv=True).stdout
        == (varinv.directory / "a/b/solution.csv").read_text()
    )


def test_the_summary_says_what_was_read(varinv):
    text = "title\nq,I\n" + "".join(f"{k},{np.cos(k / 3) + (-1) ** k / 50:.3f}\n" for k in range(30)) + "30,\n"
    summary = varinv.run("solve", varinv.write_file("d.csv", text), kernel="blur:1", prior="diff2").stdout
    assert all(
        part in summary for part in ("lines 3 to 33", "t=1, d=2", "diff2", "area", "sigma", "|Hx-d|^2 + eta", "row 31")
    )


def test_names_stay_text(varinv):
    varinv.write_file("d.csv", b'=1+1,"a,""b",\xb5\n1.5,2,3\n2,3,4\n3,4,6\n')
    assert [r.set for r in varinv.solve([[1], [2], [3]], "d.csv", each=True, method="lsq", out=".")][::2] == [
        "=1+1",
        "µ",
    ]
    with (varinv.directory / "solution.csv").open(encoding="utf-8") as file:
        assert [row[0] for row in csv.reader(file)] == ["set", "'=1+1", 'a,"b', "µ"]


def test_output_is_atomic(varinv):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (6000, 6000))

    varinv.run_json("demo", out="out")
    before = {path: path.read_bytes() for path in (varinv.directory / "out").rglob("*.*")}
    run = varinv.run("demo", seed=2, out="out", process={"preexec_fn": limit_file_size})
    assert run.returncode == 1 and "cannot write" in run.stderr
    assert {path: path.read_bytes() for path in (varinv.directory / "out").rglob("*.*")} == before


def test_an_input_is_never_overwritten(varinv):
    run = varinv.run("solve", varinv.write_file("fit.csv", "1.5\n2\n3\n"), matrix=[[1], [2], [3]], out=".")
    assert run.returncode == 2 and (varinv.directory / "fit.csv").read_text() == "1.5\n2\n3\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "best"}, "refined|vb"),
        ({"sigma": -1}, "positive"),
        ({"level": 95}, "between 0 and 1"),
        ({"colour": 1}, "--colour"),
        ({"prior": "diff3"}, "diff2"),
        ({"prior": "L.csv"}, "No such file"),
        ({"prior": np.eye(7)}, "7 columns"),
        ({"ends": "free,periodic"}, "alone"),
        ({"grid": "0:1:7"}, "7 points"),
        ({"grid": "1:0:40"}, "must increase"),
        ({"grid": "log:0:1:40"}, "positive"),
        ({"grid": "0:1"}, "A:B:N"),
        ({"shape": "6x7"}, "42 unknowns"),
        ({"rule": "gcv"}, "tikhonov"),
        ({"sigma": 1, "eta": 1, "lambda_": 2}, "disagree"),
        ({"trust_sigma": True}, "sigma column"),
        ({"extra": "t"}, "no column t"),
        ({"extra": "1,2"}, "extra column 2"),
        ({"extra": "1,2", "prior": "identity"}, "unpenalised"),
        ({"area": "50:60"}, "outside"),
        ({"correlation": -np.eye(60)}, "positive definite"),
        ({"correlation": np.tri(60)}, "symmetric"),
        ({"prior_mean": [1, 2]}, "2 values"),
        ({"kernel": "gauss"}, "blur:WIDTH"),
        ({"columns": "d=4"}, "no column 4"),
        ({"method": "lsq", "adapt": 1}, "hyperpriors"),
    ],
)
def test_bad_options(varinv, options, message):
    assert message in varinv.get_input_error(*make_blur_problem(), **options)


def test_problems_that_have_no_answer(varinv):
    assert "say nothing" in varinv.get_input_error(np.zeros((5, 3)), [1, 2, 3, 4, 5])
    assert "neither the data nor the prior" in varinv.get_input_error(
        np.diff(np.eye(9), axis=0), list(range(8)), prior="diff1"
    )
    assert "fix --sigma" in varinv.get_input_error(np.eye(2), [1, 2], prior="none")
    assert "all the data are missing" in varinv.get_input_error(np.eye(2), [np.nan, np.nan])
    assert "choose units" in varinv.get_input_error(1e200 * np.eye(2), [1, 2])


def test_a_problem_too_large_is_refused_with_its_size(varinv):
    run = varinv.run("demo", "shaw", size="3000000x2000000")
    assert run.returncode == 2 and "needs 48000.0 GB" in run.stderr
    assert "needs 8000.0 GB" in varinv.get_input_error(None, np.ones((100000, 2)), kernel="abel", grid="0:1:10000000")


@skip_if_sanitized
@pytest.mark.parametrize("kind", [resource.RLIMIT_AS, resource.RLIMIT_DATA])
@pytest.mark.parametrize(("megabytes", "statuses"), [(150, {2}), (380, {0, 1, 2}), (1000, {0}), (2500, {0})])
def test_a_memory_limit_gives_a_result_or_an_error(varinv, kind, megabytes, statuses):
    def set_limits():
        resource.setrlimit(kind, (megabytes * 10**6,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))  # OpenBLAS retries a failed mmap for ever.

    settings = {"preexec_fn": set_limits, "env": os.environ | {"OMP_NUM_THREADS": "32"}}
    process = varinv.run("demo", "heat", size="900x700", prior="diff2", noise="gaussian", threads=8, process=settings)
    assert process.returncode in statuses
    assert "eta" in process.stdout if process.returncode == 0 else "memory" in process.stderr


@pytest.mark.parametrize(
    ("formula", "name"), [("a*lgamma(x)", "lgamma"), ("exp(-x)*a (x+1)", "a"), ("a*Exp(x)", "Exp")]
)
def test_an_unknown_function_is_named(varinv, formula, name):
    data = varinv.write_file("d.csv", "x,y\n1,2\n2,4.1\n3,5.9\n")
    process = varinv.run("fit", data, model=f"y ~ {formula}", start="a=1")
    assert process.returncode == 2 and f"there is no function '{name}'" in process.stderr
    functions = process.stderr.strip().split("the functions are ")[1].split(", ")
    arguments = {"atan2": "1, 1", "acosh": "2", "voigt": "1, 1, 1"} | {f"bessel{kind}": "0, 1" for kind in "ijky"}
    calls = "+".join(f"{function}({arguments.get(function, 0.5)})" for function in functions)
    assert varinv.run_json(
        "fit", data, model=f"y ~ a*x + 0*abs({calls})", start="a=1", method="lsq"
    ).mean == pytest.approx([27.9 / 14])


def test_the_manual_lists_every_option(varinv):
    help_options = set(
        re.findall(
            r"^ +(?:-\w, )?(--[a-z-]+)",
            "".join(varinv.run(command, help=True).stdout for command in ("solve", "fit", "demo")),
            re.MULTILINE,
        )
    )
    documented_options = set(re.findall(r"`(--[a-z-]+)", (ROOT / "docs" / "options.md").read_text()))
    assert len(help_options) > 30 and help_options - {"--help"} <= documented_options <= help_options


def test_no_library_is_taken_from_the_current_directory(tmp_path):
    for name in ("libpopt.so.0", "libjansson.so.4"):
        (tmp_path / name).write_text("not a library")
    assert "cauchy" in subprocess.check_output([BUILD / "varinv", "demo"], cwd=tmp_path, text=True)


@skip_if_sanitized
def test_an_installed_library_is_found(tmp_path):
    def run(*command, **extra):
        return subprocess.run(
            command, cwd=tmp_path, capture_output=True, text=True, check=True, env=os.environ | extra
        ).stdout

    prefix, source = tmp_path / "prefix", ROOT / "examples" / "first_solve.c"
    run("cmake", "--install", BUILD, "--prefix", prefix)
    assert "cauchy" in run(prefix / "bin" / "varinv", "demo")
    flags = run("pkg-config", "--cflags", "--libs", "varinv", PKG_CONFIG_PATH=str(next(prefix.rglob("pkgconfig"))))
    run("cc", source, "-o", "plain", *flags.split())
    headers = [prefix / "include" / "varinv" / f"{name}.h" for name in ("varinv", "study", "io", "ranks")]
    for language in (["-xc", "-std=c11"], ["-xc++"]):
        run("cc", *language, "-pedantic-errors", "-fsyntax-only", f"-I{prefix}/include", *headers)
    (tmp_path / "CMakeLists.txt").write_text(
        f"cmake_minimum_required(VERSION 4.4)\nproject(user C)\nfind_package(varinv 0.1 REQUIRED)\n"
        f"add_executable(user {source})\ntarget_link_libraries(user varinv::varinv)\n"
    )
    run("cmake", "-B", "built", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", "built")
    for program in ("./plain", "built/user"):
        assert [float(line.split()[2]) for line in run(program).splitlines()] == pytest.approx([1, 2, 3], abs=0.03)
