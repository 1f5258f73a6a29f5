import shutil

import pytest

from gradgauge.errors import UsageError
from gradgauge.history import branch


def test_results_outlive_their_folder_on_a_branch_and_the_checkout_stays_as_it_is(scratch, monkeypatch):
    monkeypatch.chdir(scratch.root)
    scratch.git("config", "user.name", "Tester")
    scratch.git("config", "user.email", "tester@example.invalid")
    head, folder = scratch.commit({".gitignore": "results"}), scratch.root / "results"

    def measure(name):
        branch.restore("history", folder)
        (folder / "machine").mkdir(parents=True, exist_ok=True)
        for file in ("benchmarks.json", f"machine/{name}"):
            (folder / file).write_text(name)
        assert branch.keep("history", folder) and not branch.keep("history", folder)
        shutil.rmtree(folder)

    measure("first")
    # As in a new clone.
    scratch.git("update-ref", "refs/remotes/origin/history", "history")
    scratch.git("branch", "-D", "history")
    measure("second")
    branch.restore("history", folder)
    assert sorted(path.read_text() for path in folder.glob("machine/*")) == ["first", "second"]
    assert scratch.git("rev-list", "--count", "history") == "2"
    assert (scratch.git("rev-parse", "HEAD"), scratch.git("status", "--porcelain")) == (head, "")
    with pytest.raises(UsageError, match="holds something else"):
        branch.restore("main", folder)
