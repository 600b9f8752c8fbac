"""Lists of files, stacked arrays, images of voxels, and results that are solved again on demand."""

import pickle

import numpy as np
import pytest
import varinv

pytestmark = pytest.mark.filterwarnings("ignore::varinv.ResultWarning")

T = np.arange(1, 25) * 10.0
OPTIONS = {"kernel": "decay", "grid": "log:5:1000:16", "noise": "gaussian"}


def make_decays(times):
    decays = 100 * np.exp(-T / np.asarray(times, float)[..., None])
    return decays + 0.3 * np.random.default_rng(0).standard_normal(decays.shape)


def test_a_compact_result_gives_the_draws_of_its_own_solve(tmp_path):
    decays = make_decays(np.linspace(40, 80, 9))
    results = varinv.solve(t=T, d=decays.T, **OPTIONS)
    alone = varinv.solve(t=T, d=decays[8], **OPTIONS)
    np.testing.assert_array_equal(results.mean[:, 8], alone.mean)
    np.testing.assert_array_equal(results[8].sample(5), alone.sample(5))
    np.testing.assert_array_equal(results[8].cov(), alone.cov())
    assert results.derived["log_mean"].sd[8] == alone.derived["log_mean"].sd
    results[8].save(tmp_path)
    np.testing.assert_array_equal(np.load(tmp_path / "mean.npy"), alone.mean)


@pytest.mark.parametrize("data_axis", [0, -1])
def test_an_image_of_voxels_gives_maps(data_axis):
    times = np.array([[40, 50, 60], [70, 80, 90]])
    image, mask = make_decays(times), times == 50
    image[1, 2] = np.nan
    results = varinv.solve(t=T, d=np.moveaxis(image, -1, data_axis), mask=mask, **OPTIONS)
    assert len(results) == 4 and results.mean.shape == ((16, 2, 3) if data_axis == 0 else (2, 3, 16))
    expected = np.where(mask | (times == 90), np.nan, times)
    np.testing.assert_allclose(results.derived["log_mean"].mean, expected, rtol=0.1)
    np.testing.assert_array_equal(results.converged, ~np.isnan(expected))


def test_a_list_of_files_with_a_failed_one(tmp_path):
    paths = [tmp_path / f"{name}.csv" for name in "abc"]
    for path, decay in zip(paths, make_decays([40, 50, 60]), strict=True):
        np.savetxt(path, np.column_stack([T, decay]), delimiter=",", header="t,y", comments="")
    paths[1].write_text("t,y\n")
    with pytest.warns(varinv.ResultWarning, match="data set 1: the data set failed"):
        results = varinv.fit("y ~ a*exp(-t/x)", paths, {"a": 90, "x": 30})
    for copy in (results, pickle.loads(pickle.dumps(results))):
        np.testing.assert_allclose(copy.params["x"].mean, [40, np.nan, 60], rtol=0.02)
        assert np.isnan(copy.fitted).all(axis=0).tolist() == [False, True, False]
        assert "no rows of numbers" in copy["b.csv"].failure and copy[0].failure is None
    with pytest.raises(varinv.InputError, match="no posterior"):
        results[1].cov()
