"""Several files, failed sets, matched peaks, compact results and --smooth-sets."""

import csv
import json

import numpy as np
import pytest

T = np.arange(1, 49) * 5.0
FAST = {"kernel": "decay", "grid": "log:2:2000:30"}


def write_table(path, header, *columns):
    np.savetxt(path, np.column_stack(columns), delimiter=",", header=header, comments="")
    return path.name


def make_decays(components, noise=0.2, seed=0):
    """A column for each list of (amplitude, time) pairs."""
    decays = np.column_stack([sum(a * np.exp(-T / x) for a, x in pairs) for pairs in components])
    return decays + noise * np.random.default_rng(seed).standard_normal(decays.shape)


def write_files(directory, decays):
    return [write_table(directory / f"s{k}.csv", "time (ms),signal", T, d) for k, d in enumerate(decays.T)]


def read_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_each_file_has_the_answer_of_solving_it_alone(varinv, tmp_path):
    """Ten sets, so that the last ones are compacted."""
    names = write_files(tmp_path, make_decays([[(100, 30 + 3 * k)] for k in range(10)]))
    series = json.loads(varinv.run("solve", *names, **FAST, json=True, threads=2, out="out").stdout)
    assert [result["set"] for result in series] == names
    for index in (1, 9):
        alone = json.loads(varinv.run("solve", names[index], **FAST, json=True, threads=1).stdout)
        for result in (alone, series[index]):
            result["derived"] = list(result["derived"].values())  # The peaks' numbers may differ.
        assert series[index] == alone | {"set": names[index], "failure": None}
    rows = read_rows(tmp_path / "out/derived.csv")
    assert list(rows[0]) == ["set", "name", "mean", "sd", "lower", "median", "upper"]
    log_means = [float(row["mean"]) for row in rows if row["name"] == "log_mean"]
    np.testing.assert_allclose(log_means, 30 + 3 * np.arange(10), rtol=0.06)
    saved = json.loads((tmp_path / "out/summary.json").read_text())
    assert [[entry["path"] for entry in result["inputs"]] for result in saved] == [[name] for name in names]
    assert "log_mean (ms)" in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize("options", [{}, {"prior": "diff2", "no_nonneg": True}])
def test_a_blank_column_fails_alone(varinv, tmp_path, options):
    decays = make_decays([[(100, 40)]] * 3)
    decays[:, 0] = np.nan
    data = varinv.write_data(np.column_stack([T, decays]))
    process = varinv.run("solve", data, columns="t=1", each=True, json=True, out="out", **FAST, **options)
    failed, *others = json.loads(process.stdout)
    assert process.returncode == 3
    assert "missing" in failed["failure"] and failed["verdict"]["level"] == "failure"
    assert set(failed["mean"]) == {None} and failed["derived"]["area"]["mean"] is None
    assert all(result["failure"] is None and result["converged"] for result in others)
    assert np.isnan(np.load(tmp_path / "out/mean.npy")).any(axis=1).tolist() == [True, False, False]


def test_an_unreadable_file_fails_alone(varinv, tmp_path):
    names = write_files(tmp_path, make_decays([[(100, 40)], [(100, 80)]]))
    (tmp_path / "empty.csv").write_text("time,signal\n")
    options = {"model": "signal ~ a*exp(-time/x)", "start": "a=80,x=50"}
    process = varinv.run("fit", "empty.csv", *names, **options, out="out")
    assert process.returncode == 3
    assert "Failed   empty.csv: empty.csv: it holds no rows of numbers" in process.stdout
    times = [row["mean"] for row in read_rows(tmp_path / "out/derived.csv") if row["name"] == "x"]
    assert times[0] == "" and list(map(float, times[1:])) == pytest.approx([40, 80], rel=0.02)
    for arguments, message in ((["empty.csv"] * 2, "no rows"), ([*names, "absent.csv"], "absent.csv: No such file")):
        process = varinv.run("fit", *arguments, **options)
        assert process.returncode == 2 and message in process.stderr


def test_compacted_groups_equal_their_own_fits(varinv, tmp_path):
    decays = make_decays([[(100, 30 + k)] for k in range(10)])
    decays[5, 9] += 20
    name = write_table(tmp_path / "d.csv", "g,t,y", np.repeat(range(10), 48), np.tile(T, 10), decays.T.ravel())
    options = {"model": "y ~ a*exp(-t/x)", "start": "a=80,x=50", "predict": "t=0:9:3", "derive": "r=1/x", "json": True}
    last = json.loads(varinv.run("fit", name, by="g", out="out", **options).stdout)[-1]
    alone = json.loads(varinv.run("fit", name, where="g=9", **options).stdout)
    assert last == alone | {"set": "9", "failure": None}
    assert last["outliers"] == [9 * 48 + 6]


def test_peaks_keep_their_numbers(varinv, tmp_path):
    """The fast component is absent from the first and last sets, and the slow one drifts."""
    components = [[(100, 90 + 10 * k), (100 * (0 < k < 3), 12)] for k in range(4)]
    names = write_files(tmp_path, make_decays(components, noise=0.05))
    for k, result in enumerate(json.loads(varinv.run("solve", *names, **FAST, json=True).stdout)):
        assert result["derived"]["peak2_position"]["mean"] == pytest.approx(90 + 10 * k, rel=0.1)
        assert ("peak1_position" in result["derived"]) == (0 < k < 3)


def compute_area_errors(varinv, areas, **options):
    """The error and the sd of each set's area, for a blurred Gaussian of that area."""
    t = np.linspace(-4, 4, 41)
    data = np.outer(np.exp(-t * t / 2) / np.sqrt(2 * np.pi), areas)
    data += 0.05 * np.random.default_rng(1).standard_normal(data.shape)
    options |= {"kernel": "blur:0.5", "grid": "-4:4:30", "prior": "diff2", "columns": "t=1", "each": True}
    results = json.loads(
        varinv.run("solve", varinv.write_data(np.column_stack([t, data])), json=True, **options).stdout
    )
    mean, sd = np.array([[result["derived"]["area"][key] for key in ("mean", "sd")] for result in results]).T
    return mean - areas, sd


def test_smoothing_reduces_the_error_of_a_slow_series(varinv):
    areas = 3 + np.sin(np.linspace(0, 3, 60))
    independent, _ = compute_area_errors(varinv, areas)
    smoothed, sd = compute_area_errors(varinv, areas, smooth_sets=True)
    assert np.std(smoothed) < 0.6 * np.std(independent)
    assert np.mean(abs(smoothed) < 2 * sd) > 0.8


def test_smoothing_keeps_a_jump(varinv):
    errors, sd = compute_area_errors(varinv, np.repeat([2.0, 6.0], 10), smooth_sets=True)
    assert np.all(abs(errors) < 3.5 * sd)


def test_smoothing_needs_the_same_coordinates(varinv, tmp_path):
    names = write_files(tmp_path, make_decays([[(100, 40)]] * 4))
    write_table(tmp_path / names[2], "time,signal", 2 * T, np.exp(-T / 40))
    process = varinv.run("solve", *names, smooth_sets=True, **FAST)
    assert process.returncode == 2 and "s2.csv differs from s0.csv" in process.stderr
