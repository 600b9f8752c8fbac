"""What --out deletes, keeps and writes."""

import os
import subprocess

import pytest
from problems import BUILD

SAMPLED = {"method": "mcmc", "prior": "diff1", "noise": "gaussian", "draws": 1000, "chains": 3}
MANIFEST = ".varinv.sha256"


def read_tree(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_a_second_run_leaves_only_its_own_files(varinv):
    varinv.run_json("demo", out="out", **SAMPLED)
    earlier_names = read_tree(varinv.directory / "out").keys()
    varinv.run_json("demo", "shaw", out="out")
    varinv.run_json("demo", "shaw", out="fresh")
    names = read_tree(varinv.directory / "out").keys()
    assert names == read_tree(varinv.directory / "fresh").keys()
    assert "draws-3.csv" in earlier_names - names and any(name.endswith(".svg") for name in earlier_names - names)
    subprocess.run(["sha256sum", "--check", "--quiet", MANIFEST], cwd=varinv.directory / "out", check=True)


def test_files_that_varinv_did_not_write_survive(varinv):
    directory = varinv.directory / "out"
    varinv.run_json("demo", out="out", **SAMPLED)
    user_files = {name: name.encode() for name in ("notes.txt", "draws-9.csv", "draws-2.csv", "figures/mine.svg")}
    for name, content in (user_files | {"fit.csv": b"edited", "fit.csv.old": b"older"}).items():
        (directory / name).write_bytes(content)
    varinv.run_json("demo", out="out")
    files = read_tree(directory)
    assert user_files.items() <= files.items() and "draws-1.csv" not in files
    assert (files["fit.csv.old"], files["fit.csv.old2"], files["fit.csv"][:4]) == (b"older", b"edited", b"row,")


def test_a_manifest_cannot_name_a_file_outside_the_directory(varinv):
    (varinv.directory / "out").mkdir()
    varinv.write_file("kept.txt", "text")
    varinv.write_file(
        f"out/{MANIFEST}", subprocess.check_output(["sha256sum", "../kept.txt"], cwd=varinv.directory / "out")
    )
    varinv.run_json("demo", out="out")
    assert (varinv.directory / "kept.txt").exists()


def test_earlier_outputs_that_are_inputs_stay_for_one_run(varinv):
    varinv.run_json("demo", out="out", **SAMPLED)
    varinv.run_json("diagnose", "out/draws-1.csv", "out/draws-2.csv", out="out")
    names = {name for name in read_tree(varinv.directory / "out") if name.endswith(".csv")}
    assert names == {"draws-1.csv", "draws-2.csv", "diagnostics.csv"}
    varinv.run_json("demo", out="out")
    assert {name for name in read_tree(varinv.directory / "out") if name.endswith(".csv")} == {
        "solution.csv",
        "fit.csv",
    }


def test_outputs_of_a_version_without_a_manifest_are_renamed(varinv):
    directory = varinv.directory / "out[1]"
    varinv.run_json("demo", out=directory, **SAMPLED)
    (directory / MANIFEST).unlink()
    draws = (directory / "draws-3.csv").read_bytes()
    (directory / "prediction.csv").write_text("added an hour later")
    os.utime(directory / "prediction.csv", (0, (directory / "report.html").stat().st_mtime + 3600))
    varinv.run_json("demo", out=directory)
    files = read_tree(directory)
    assert files["draws-3.csv.old"] == draws and "prediction.csv" in files
    assert "draws-3.csv" not in files and "solution.csv.old" not in files


@pytest.mark.parametrize("options", [[], ["--json"], ["--csv"]])
def test_files_are_saved_when_standard_output_is_a_closed_pipe(tmp_path, options):
    reader, writer = os.pipe()
    os.close(reader)
    command = [BUILD / "varinv", "demo", "--out", tmp_path, *options]
    process = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert (process.returncode, process.stderr) == (0, b"")
    assert (tmp_path / "report.html").read_text().rstrip().endswith("</html>")


def test_files_are_saved_when_standard_output_is_full(tmp_path):
    with open("/dev/full", "w") as full:
        command = [BUILD / "varinv", "demo", "--out", tmp_path]
        process = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, check=False)
    assert process.returncode == 1 and "No space left" in process.stderr
    assert (tmp_path / "solution.csv").exists()
