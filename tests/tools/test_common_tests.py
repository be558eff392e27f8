"""`make sweep-common-tests` takes Transformers' tests from a checkout."""

import pytest

from sweeps.common_tests import __main__ as common_tests


def test_it_asks_for_a_checkout(tmp_path):
    with pytest.raises(SystemExit, match=r"No checkout was given.*TRANSFORMERS=PATH"):
        common_tests.main("")
    with pytest.raises(SystemExit, match=r"has no test_modeling_common\.py.*TRANSFORMERS=PATH"):
        common_tests.main(str(tmp_path))


def test_it_leaves_the_checkout_alone(tmp_path, monkeypatch):
    (mixin := tmp_path / "checkout" / "tests" / "test_modeling_common.py").parent.mkdir(
        parents=True
    )
    mixin.touch()
    monkeypatch.setattr(common_tests, "FOLDER", tmp_path / "run")
    common_tests.suite_among(common_tests.tests_in(tmp_path / "checkout"))
    assert [*mixin.parent.iterdir()] == [mixin]
    assert {"suite.py", mixin.name} <= {path.name for path in tmp_path.glob("run/tests/*")}
