"""The HTML report, its figures and the saved arrays."""

import base64
import csv
import html
import io
import re
import shlex
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image
from problems import BUILD, make_blur_matrix, make_blur_problem, make_midpoints, skip_if_sanitized
from scipy import stats

SVG = "{http://www.w3.org/2000/svg}"
BLUE = "#0072b2"
GREY = "#666666"


def read_report(varinv):
    return html.unescape((varinv.directory / "out/report.html").read_text())


def read_figures(varinv):
    return {path.stem: ElementTree.parse(path).getroot() for path in (varinv.directory / "out/figures").iterdir()}


def parse_tick_label(text):
    power = text.find(SVG + "tspan")
    return float(text.text.replace("−", "-")) ** (1 if power is None else int(power.text.replace("−", "-")))


def extract_points(figure, colour, is_log_axis=(False, False), path_index=0):
    """Return the data coordinates of an SVG path, with each axis calibrated from its tick labels."""
    paths = [path for path in figure.find(SVG + "svg") if path.get("stroke") == colour]
    points = np.array(re.findall(r"[ML](-?[\d.]+) (-?[\d.]+)", paths[path_index].get("d")), dtype=float).T
    for axis, (anchor, key, shift) in enumerate((("middle", "x", 0), ("end", "y", 4.3))):
        ticks = [t for t in figure.findall(SVG + "text") if t.get("text-anchor") == anchor and t.get(key)]
        values = np.array([parse_tick_label(t) for t in ticks])
        line = np.polyfit(
            [float(t.get(key)) - shift for t in ticks], np.log(values) if is_log_axis[axis] else values, 1
        )
        points[axis] = np.exp(np.polyval(line, points[axis])) if is_log_axis[axis] else np.polyval(line, points[axis])
    return points


@pytest.mark.parametrize("engine", ["dense", "lowrank"])
def test_figures_match_the_svd(varinv, engine):
    h, d = make_blur_problem()
    result = varinv.solve(h, d, noise="gaussian", prior="identity", engine=engine, out="out")
    parsed_figures = read_figures(varinv)
    u, s, vt = np.linalg.svd(h, full_matrices=False)
    c = u.T @ d
    eta = result.hyper.eta.median
    assert extract_points(parsed_figures["solution"], BLUE) == pytest.approx(
        np.array([result.x, result.mean]), abs=0.01
    )
    assert extract_points(parsed_figures["fit"], GREY)[1] == pytest.approx(d, abs=0.003)
    assert extract_points(parsed_figures["picard"], BLUE, (False, True))[1][:20] == pytest.approx(s[:20], rel=0.03)
    assert extract_points(parsed_figures["picard"], GREY, (False, True))[1][:20] == pytest.approx(
        np.abs(c[:20]), rel=0.03
    )
    etas, evidence = extract_points(parsed_figures["evidence"], BLUE, (True, False))
    shrinkage = etas[:, None] / (s**2 + etas[:, None])
    exact = np.log(shrinkage).sum(axis=1) / 2 - 30 * np.log(d @ d - (1 - shrinkage) @ c**2)
    assert evidence == pytest.approx(exact - exact.max(), abs=0.2)
    shrinkage = 1 / (1 + s**2 / np.geomspace(1e-12, 1e4, 4000)[:, None])
    misfit, penalty = extract_points(parsed_figures["l-curve"], BLUE, (True, True))
    curve = np.sqrt(d @ d - (1 - shrinkage**2) @ c**2), np.sqrt((1 - shrinkage) ** 2 @ (c / s) ** 2)
    assert np.hypot(np.log(misfit[:, None] / curve[0]), np.log(penalty[:, None] / curve[1])).min(axis=1).max() < 0.02
    point_spread = (vt.T * (s**2 / (s**2 + eta))) @ vt[:, 4]
    assert extract_points(parsed_figures["resolution"], BLUE, path_index=1)[1] == pytest.approx(point_spread, abs=0.015)
    sigma, density = extract_density(parsed_figures["sigma"])
    assert np.average(sigma, weights=density) == pytest.approx(result.hyper.sigma.mean, rel=0.01)
    assert np.sqrt(np.cov(sigma, aweights=density, bias=True)) == pytest.approx(result.hyper.sigma.sd, rel=0.06)


def extract_density(figure):
    """Return a density curve. Its y axis has no ticks, so add labels 0 and 1 at the edges of the plot area."""
    plot_area = figure.find(SVG + "svg")
    for value, fraction in (("0", 1), ("1", 0)):
        y = float(plot_area.get("y")) + fraction * float(plot_area.get("height")) + 4.3
        ElementTree.SubElement(figure, SVG + "text", {"text-anchor": "end", "y": str(y)}).text = value
    abscissae, density = extract_points(figure, BLUE)
    return abscissae, np.maximum(density, 0)


def test_quantile_plot_uses_the_fitted_distribution(varinv):
    t = make_midpoints(200)
    varinv.solve(t[:, None], 3 * t + np.random.default_rng(0).standard_t(8, 200), noise="t", nu=8, out="out")
    expected, observed = extract_points(read_figures(varinv)["quantiles"], GREY)
    assert expected == pytest.approx(stats.t.ppf(t, 8), abs=0.02)
    assert observed[20:-20] == pytest.approx(expected[20:-20], abs=0.25)


def test_image_has_the_orientation_of_the_mean(varinv):
    truth = np.add.outer(np.arange(6) * 10.0, np.arange(9))
    varinv.solve(np.eye(54), truth.ravel(), shape="6x9", sigma=0.01, eta=1e-6, out="out")
    uri = read_figures(varinv)["solution"].find(SVG + "image").get("{http://www.w3.org/1999/xlink}href")
    pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(uri.split(",")[1]))))
    assert pixels == pytest.approx(254 * truth / 58, abs=0.6)
    assert np.load(varinv.directory / "out/mean.npy") == pytest.approx(truth, abs=1e-3)


@pytest.mark.parametrize(
    "options, pattern",
    [
        ({}, "This result can be trusted"),
        ({"noise": "gaussian"}, "with care.*the data hold outliers"),
        ({"noise": "t", "method": "vb"}, "with care.*too narrow"),
        ({"noise": "t", "max_iter": 2, "status": 3}, "Do not trust"),
    ],
)
def test_report_starts_with_verdict_and_ends_with_methods(varinv, options, pattern):
    h, d = make_blur_problem()
    d[[10, 25, 30]] += [1, -1, np.nan]
    varinv.solve(h, d, prior="diff2", out="out", **options)
    assert re.search(rf"</h1><section[^>]*><strong>[^<]*{pattern}", read_report(varinv))
    assert re.search(
        r"Methods</h2><p>We estimated 40 unknowns from 59 data[^<]*second differences[^<]*</p>\s*</body>",
        read_report(varinv),
    )


EXPECTED_FIGURES = {
    "demo cauchy-impulsive --prior diff1": (
        "solution fit residuals noise quantiles nu evidence l-curve picard resolution trace-1"
    ),
    "demo shaw": "solution draws fit residuals",
    "demo shaw --method vb --start-eta 10 --check": "sweeps-eta sigma",
    "demo shaw --method lsq --size 30x5": "solution fit",
    "demo shaw --noise-level 0": "solution fit",
    "demo shaw --size 60x36 --shape 3x3x4": "solution sd truth resolution",
    "demo phillips --prior tv --noise t --profile-nu --size 40x20": "picard nu-profile",
    "demo growth": "parameter-3 fit alpha gamma",
    "compare demo cauchy-skew": "comparison solutions solution",
    "sensitivity demo cauchy": "sensitivity solutions solution",
}


@pytest.mark.parametrize("arguments", EXPECTED_FIGURES)
def test_each_result_type_has_its_figures(varinv, arguments):
    process = varinv.run(*arguments.split(), out="out")
    assert process.stdout.endswith("The report is out/report.html\n"), process.stderr
    assert set(EXPECTED_FIGURES[arguments].split()) <= set(read_figures(varinv))
    assert read_report(varinv).count("<figure>") == len(read_figures(varinv))
    assert not re.search(
        r"\b(nan|inf)\b|\(null\)|<script|href=\"(?!data:)", re.sub(r"base64,[^\"]*", "", read_report(varinv))
    )


def test_impedance_gets_a_nyquist_plot_and_complex_arrays(varinv):
    f = np.geomspace(1e-2, 1e4, 50)
    z = (1 + 2 / (1 + (2j * np.pi * f * 0.01) ** 0.8)) * (1 + np.random.default_rng(0).normal(0, 0.002, 50))
    varinv.solve(None, np.column_stack([f, z.real, z.imag]), kernel="drt", d_label="Z (Ω)", out="out")
    assert extract_points(read_figures(varinv)["nyquist"], GREY) == pytest.approx(
        np.array([z.real, -z.imag]), abs=0.003
    )
    assert "−Im Z (Ω)" in read_report(varinv)
    assert np.load(varinv.directory / "out/fitted.npy") == pytest.approx(z, rel=0.01)


def run_chromium(varinv, *flags):
    uri = (varinv.directory / "out/report.html").as_uri()
    command = ["chromium", "--headless", "--no-sandbox", "--disable-gpu", f"--user-data-dir={varinv.directory}/profile"]
    return subprocess.run([*command, *flags, uri], capture_output=True, text=True, check=True, timeout=120).stdout


def solve_with_markup_in_names(varinv):
    rows = np.column_stack([make_midpoints(60), make_blur_problem()[1], -make_blur_problem()[1]])
    text = b"<b>\xb5s,<script>alert(1)</script>,=1+1\n" + "\n".join(",".join(map(str, row)) for row in rows).encode()
    options = {"kernel": "blur:0.05", "title": "</title><script>it's", "y_label": "]]>&amp;", "out": "out"}
    return varinv.solve(None, varinv.write_file("d.csv", text), each=True, **options)


def test_user_text_is_escaped(varinv):
    results = solve_with_markup_in_names(varinv)
    raw = (varinv.directory / "out/report.html").read_text()
    assert "<script" not in raw
    assert "<b>" not in raw
    texts = {text.text for figure in read_figures(varinv).values() for text in figure.iter(SVG + "text")}
    assert {"<script>alert(1)</script>", "=1+1", "<b>\u00b5s", "]]>&amp;"} <= texts
    for name in ("solution.csv", "fit.csv"):
        with open(varinv.directory / "out" / name) as file:
            assert {row["set"] for row in csv.DictReader(file)} == {"<script>alert(1)</script>", "'=1+1"}
    assert "--title=</title><script>it's" in shlex.split(re.search("<code>(.*?)</code>", read_report(varinv))[1])
    assert np.array_equal(np.load(varinv.directory / "out/mean.npy"), [result.mean for result in results])


@skip_if_sanitized
def test_chromium_renders_the_report(varinv):
    solve_with_markup_in_names(varinv)
    dom = run_chromium(varinv, "--dump-dom")
    assert "<script" not in dom
    assert "<h1>Data set &lt;script&gt;alert(1)&lt;/script&gt;</h1>" in dom
    assert dom.count("<figure>") == len(read_figures(varinv))
    varinv.run("demo", "cauchy", out="out")
    run_chromium(varinv, f"--screenshot={varinv.directory}/shot.png", "--window-size=940,900")
    pixels = np.asarray(Image.open(varinv.directory / "shot.png").convert("RGB")).astype(int)
    assert np.sum(np.abs(pixels - [194, 221, 237]).max(axis=2) < 4) > 10000  # The fill colour of the interval band.


@skip_if_sanitized
def test_report_of_a_million_rows_is_below_one_megabyte(varinv):
    rng = np.random.default_rng(0)
    t = make_midpoints(10**6)
    d = np.sin(20 * t) + rng.standard_t(2, t.size)
    assert (
        varinv.run("solve", varinv.write_data(d), matrix=np.vander(t, 3), noise="gaussian", out="out").returncode == 0
    )
    assert (varinv.directory / "out/report.html").stat().st_size < 1e6
    assert run_chromium(varinv, "--dump-dom").count("<figure>") == len(read_figures(varinv))


def test_many_data_sets_are_summarised(varinv):
    h = make_blur_matrix(30, 20)
    varinv.solve(
        h, (h @ np.ones(20))[:, None] + np.random.default_rng(0).normal(0, 0.01, (30, 40)), each=True, out="out"
    )
    assert "Of the 40 data sets, 4 are shown" in read_report(varinv)
    assert "<th>c40</th>" in read_report(varinv)


def test_diagnose_writes_a_report(varinv):
    np.savetxt(varinv.directory / "draws.csv", np.random.default_rng(0).normal(size=(500, 1)).cumsum(), header="mu")
    assert varinv.run("diagnose", "draws.csv", out="out").returncode == 3
    assert "they have not mixed" in read_report(varinv)
    assert set(read_figures(varinv)) == {"trace-1", "autocorrelation-1"}


def test_c_example_writes_a_report(varinv):
    t = np.geomspace(0.01, 10, 80)
    data = varinv.write_file("d", np.column_stack([t, 2 * np.exp(-t) + np.random.default_rng(0).normal(0, 0.01, 80)]))
    output = subprocess.check_output([BUILD / "tests/file_to_report", data, "out/report.html"], cwd=varinv.directory)
    assert float(output.split()[2]) == pytest.approx(2, abs=0.03)
    assert "relaxation time" in read_report(varinv)
