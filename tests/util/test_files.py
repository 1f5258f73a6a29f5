import os
import stat

import pytest

from gradgauge.base.util.files import is_private, private_folder, replace_file


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("permissions", [0o600, 0o664, 0o755], ids=oct)
def test_a_replaced_file_keeps_its_permissions_and_its_links(tmp_path, permissions):
    (served := tmp_path / "served").write_text("old")
    served.chmod(permissions)
    (link := tmp_path / "link").symlink_to("served")
    replace_file(link, b"new")
    assert (link.is_symlink(), served.read_bytes(), mode(served)) == (True, b"new", permissions)
    assert sorted(os.listdir(tmp_path)) == ["link", "served"]


def test_a_link_to_nothing_gets_its_target(tmp_path):
    (tmp_path / "link").symlink_to("later")
    replace_file(tmp_path / "link", b"new")
    assert (tmp_path / "later").read_bytes() == b"new"


@pytest.mark.parametrize("opened", ["cache", "."])
def test_a_cache_that_others_can_write_to_or_swap_is_replaced_by_a_private_one(tmp_path, opened):
    wanted = tmp_path / "cache"
    assert private_folder(wanted) == wanted and mode(wanted) == 0o700
    (tmp_path / opened).chmod(0o777)
    substitute = private_folder(wanted)
    assert not is_private(wanted) and not substitute.is_relative_to(tmp_path)
    assert mode(substitute) == 0o700 and private_folder(wanted) == substitute
