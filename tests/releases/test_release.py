import pytest

from gradgauge.errors import UsageError
from gradgauge.matrix.composition import compose_settings
from gradgauge.matrix.overrides import for_hydra
from gradgauge.matrix.sweep import Sweep
from gradgauge.runner.catalog import Catalog
from gradgauge.runner.releases import parse_releases


@pytest.mark.parametrize("typed", ["2.8,2.10", " 2.10, 2.8,", "2.8 2.10 2.8", "v2.8,2.10.*", [2.8, "2.10.x"]])
def test_releases_are_read_as_people_type_them(typed):
    assert list(map(str, parse_releases(typed))) == ["2.8", "2.10"]


@pytest.mark.parametrize(
    ("typed", "says"),
    [("2.7", "2.8 or later"), (2.10, "in quotes"), ("", "No release"), ("latest", "as 2.16"), (2, "as 2.16")],
)
def test_a_bad_release_is_refused_with_a_remedy(typed, says):
    with pytest.raises(UsageError, match=says):
        parse_releases(typed)


@pytest.mark.parametrize("typed", ["torch=2.8,2.10", "torch=[2.8, 2.10]", "torch='2.8,2.10'"])
def test_hydra_does_not_read_a_release_as_a_number(typed):
    settings = compose_settings(for_hydra([typed], Catalog(), is_sweep=False), Catalog())
    assert list(map(str, settings.releases)) == ["2.8", "2.10"]
    sweep = Sweep.of([typed, "scenario=forces"], Catalog())
    assert (list(map(str, sweep.releases)), len(sweep.jobs)) == (["2.8", "2.10"], 1 if "[" in typed else 2)


def test_an_experiment_names_releases(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/good.yaml").write_text("scenario: forces\ntorch: [2.8, '2.10', 2.16.0]")
    (tmp_path / "experiment/bad.yaml").write_text("scenario: forces\ntorch: [2.8, 2.10]")
    good, bad = (Sweep.of([f"experiment={name}"], Catalog((tmp_path,))) for name in ("good", "bad"))
    assert list(map(str, good.releases)) == ["2.8", "2.10", "2.16.0"]
    with pytest.raises(UsageError, match="in quotes"):
        bad.with_environments()
