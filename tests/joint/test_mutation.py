import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from torch import nn

from gradgauge.errors import UsageError
from gradgauge.joint import compile

VIEWS = [
    lambda h: h[1:],
    lambda h: h[None],
    lambda h: h[..., ::2],
    lambda h: h.transpose(0, -1),
    lambda h: h.movedim(0, -1),
    lambda h: h.flatten(),
    lambda h: h.narrow(-1, 0, h.shape[-1] // 2),
    lambda h: h[0] if h.dim() > 1 and len(h) else h,
    lambda h: h.diagonal() if h.dim() > 1 else h,
    lambda h: h.clone(),
]
WRITES = [
    lambda h, w: h.add_(w),
    lambda h, w: h.copy_(w),
    lambda h, w: h.zero_(),
    lambda h, w: h.mul_(3),
    lambda h, w: h.masked_fill_(h > 0, 2.0),
    lambda h, w: h.detach().sub_(1),
]
EDITS = st.tuples(st.lists(st.sampled_from(VIEWS), max_size=3), st.sampled_from(WRITES))


@settings(
    max_examples=25,
    phases=[Phase.generate],
    deadline=None,
    derandomize=True,
    suppress_health_check=list(HealthCheck),
)
@given(edits=st.lists(EDITS, min_size=1, max_size=3))
def test_writes_through_any_views_reach_every_alias(agrees, edits):
    def fn(x, w):
        early, seen = x.T, []
        for views, write in edits:
            h = x
            for view in views:
                h = view(h)
            write(h, w)
            seen.append(h.sum())
        return early * 2, seen

    agrees(
        fn,
        (torch.randn(3, 4, requires_grad=True).clone(), torch.randn((), requires_grad=True)),
        dynamic=False,
    )


def test_other_ways_to_write_are_followed(agrees):
    def fn(x):
        h, total, flags = x * 2, torch.zeros(4), x > 0
        h[torch.tensor([0, 2])] = 1.0
        h[x < -1] = 0
        h.unsqueeze_(0).t_()
        torch.add(total, x.detach(), out=total)
        flags &= x < 1
        total.data.clamp_(min=0)
        total //= 0.3
        total.chunk(2)[1].add_(1)
        total.unbind()[0].neg_()
        return h, total.half().add_(total), flags, torch.empty(4).uniform_() + torch.empty(4).normal_()

    agrees(fn, (torch.randn(4, requires_grad=True),), (torch.randn(4, requires_grad=True),))


def test_overlapping_windows_get_eagers_gradient(agrees):
    agrees(lambda x: (x * 2)[1:].as_strided((3, 2), (1, 1)), (torch.randn(5, requires_grad=True),))


def test_a_backward_sees_a_buffer_as_it_was_when_read(agrees):
    class Tracked(nn.BatchNorm1d):
        def forward(self, x):
            return x * self.running_var.clone() + super().forward(x)

    agrees(Tracked(2), *[(torch.randn(3, 2, requires_grad=True),)] * 2, order=2)


def test_results_alias_what_they_alias_in_eager_and_nothing_else():
    x = torch.zeros(4)
    same, view, copy, duplicate, h, part = compile(
        lambda x: (x, x[1:], x.clone(), x + 1, h := x + 1, h[2:]), "eager"
    )(x)
    view += 1
    part += 1
    assert same is x and x.tolist() == [0, 1, 1, 1]
    assert copy.tolist() == [0] * 4 and duplicate.tolist() == [1] * 4 and h.tolist() == [1, 1, 2, 2]


def test_a_strided_input_is_read_and_written_in_place():
    x = torch.arange(6.0)
    assert compile(lambda x: x.mul_(2) + 1, "eager")(x[::2]).tolist() == [1, 5, 9]
    assert x.tolist() == [0, 1, 4, 3, 8, 5]


@pytest.mark.parametrize("view", [lambda x: x.unfold(0, 2, 1), lambda x: x[:2].expand(3, 2)])
@pytest.mark.parametrize("write", [lambda x: x[0].mul_(2), lambda x: x.fill_(5)])
@pytest.mark.parametrize("is_warm", [False, True])
def test_a_write_to_an_input_whose_elements_share_memory_is_eagers(view, write, is_warm):
    def fn(x):
        write(x)
        return x + 1

    compiled, mine, eagers = compile(fn, "eager"), torch.arange(1.0, 5), torch.arange(1.0, 5)
    if is_warm:
        compiled(torch.ones(3, 2))
    with pytest.warns(RuntimeWarning, match="in eager"):
        assert torch.equal(compiled(view(mine)), fn(view(eagers)))
    assert torch.equal(mine, eagers)


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: torch.from_numpy(x.numpy()), torch.from_dlpack])
def test_writing_to_memory_that_two_inputs_share_is_refused(wrap):
    compiled, x = compile(lambda a, b: a.add_(1) * b, "eager", fullgraph=True), torch.ones(4)
    compiled(x[:2], wrap(x[2:]))
    for a, b in ((x[:2], wrap(x[1:3])), (wrap(x[1:3]), x[:2])):
        with pytest.raises(UsageError, match="changes a in place, which shares memory with b"):
            compiled(a, b)


@pytest.mark.parametrize(
    "make",
    [
        lambda p: torch.optim.SGD(p, 0.1),
        lambda p: torch.optim.SGD(p, torch.tensor(0.1), momentum=0.9),
        lambda p: torch.optim.AdamW(p, torch.tensor(0.1)),
        lambda p: torch.optim.Adam(p, 0.1, foreach=True),
        lambda p: torch.optim.RMSprop(p, 0.1),
    ],
    ids=["sgd", "momentum", "adamw", "adam_foreach", "rmsprop"],
)
def test_a_whole_training_step_follows_eager(make):
    def train(wrap):
        torch.manual_seed(0)
        model = nn.Linear(3, 2).double()
        optimiser = make(model.parameters())

        @wrap
        def step(x):
            optimiser.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimiser.step()
            return loss.item()

        losses = []
        for _ in range(6):
            losses.append(step(torch.randn(3, 3).double()))
            if isinstance(rate := optimiser.param_groups[0]["lr"], torch.Tensor):
                rate.mul_(0.5)
        return step, (losses, model.weight, model.weight.grad, optimiser.state_dict()["state"])

    (step, seen), (_, expected) = train(lambda step: compile(step, "eager")), train(lambda step: step)
    torch.testing.assert_close(seen, expected)
    assert type(seen[0][0]) is float
    assert (step.stats.traces, step.stats.builds) == (2, 1)


def test_backward_inside_accumulates_into_grad():
    w = torch.ones(2, requires_grad=True)
    step = compile(lambda x: (w * x).sum().backward(), "eager")
    for _ in range(3):
        step(torch.tensor([1.0, 2.0]))
    assert w.grad.tolist() == [3, 6]


@pytest.mark.parametrize("lazy", [lambda z: z.conj(), lambda z: z.conj().imag], ids=["conjugate", "negative"])
def test_a_write_reaches_an_input_that_is_a_lazy_view(lazy):
    def fn(x):
        return x.add_(1) * 2

    found = []
    for f in (compile(fn, "eager"), fn):
        memory = torch.tensor([1 + 2j, 3 - 4j])
        found.append((f(lazy(memory)), memory))
    torch.testing.assert_close(*found)
