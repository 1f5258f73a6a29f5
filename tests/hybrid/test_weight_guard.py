import pytest
import torch

from gradgauge.hybrid.weight_guard import WeightGuard


def replace_data(weight):
    weight.data = weight.data + 1


@pytest.mark.parametrize(
    "change",
    [lambda w: w.mul_(2), lambda w: w.data[1:].mul_(2), replace_data, lambda w: w.numpy().fill(3)],
    ids=["in place", "through data", "new data", "through numpy"],
)
def test_a_write_is_noticed_by_every_watcher(change):
    weight = torch.rand(4)
    watches = [WeightGuard(weight), WeightGuard(weight)]
    assert all(watch.still_holds(weight) for watch in watches)
    change(weight)
    assert not any(watch.still_holds(weight) for watch in watches)


def test_a_write_through_an_older_numpy_view_is_noticed():
    weight = torch.rand(4)
    view = weight.numpy()
    watch = WeightGuard(weight)
    view[0] = 7
    assert not watch.still_holds(weight)


def test_writing_the_same_values_is_no_change_and_watching_moves_nothing():
    weight = torch.rand(4)
    address, watch = weight.data_ptr(), WeightGuard(weight)
    weight.copy_(weight.clone())
    assert watch.still_holds(weight)
    assert weight.data_ptr() == address
