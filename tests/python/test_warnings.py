"""Every warning is issued by the call that solves."""

import pickle

import numpy as np
import pytest
import varinv

POSITIONS = np.linspace(0, 1, 300)
MATRIX = np.column_stack([np.ones(300), POSITIONS])
DATA = np.sin(9 * POSITIONS) + 0.01 * np.random.default_rng(0).standard_normal(300)


def test_a_solve_issues_the_warnings_of_its_checks():
    with pytest.warns(varinv.ResultWarning) as issued:
        result = varinv.solve(MATRIX, DATA, prior="none", noise="gaussian")
    assert [str(warning.message) for warning in issued] == result.warnings
    assert {warning.filename for warning in issued} == {__file__}
    assert not result.verdict.checks["runs"].passed
    assert result.verdict.level == result.to_dict()["verdict"]["level"] == "warning"
    assert pickle.loads(pickle.dumps(result)).verdict == result.verdict


def test_a_batch_issues_each_distinct_warning_once():
    sets = np.column_stack([DATA] * 12 + [DATA[::-1]])
    with pytest.warns(varinv.ResultWarning) as issued:
        results = varinv.solve(MATRIX, sets, prior="none", noise="gaussian")
    messages = sorted(str(warning.message).split(": ", 1)[1] for warning in issued)
    assert messages == sorted({message for result in results for message in result.warnings})


def test_a_study_issues_its_warnings():
    with pytest.warns(varinv.ResultWarning) as issued:
        study = varinv.compare(MATRIX, DATA, prior="none", noise=["gaussian", "t"])
    assert [str(warning.message) for warning in issued] == study.warnings
    assert any(warning.startswith("gaussian: the residuals") for warning in study.warnings)
