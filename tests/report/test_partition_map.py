import io
import subprocess
import sys

from gradgauge.report.partition_map import partition_map


def segment(target, ops, reason=None, needs_grad=False):
    return {
        "name": "",
        "target": target,
        "ops": ["op"] * ops,
        "reason": reason,
        "needs_grad": needs_grad,
        "built": None,
    }


def document(*segments):
    return {"graphs": [{"name": "forward", "segments": segments}, {"name": "backward", "segments": []}]}


def test_widths_follow_op_counts_and_one_op_stays_visible():
    figure = partition_map(
        document(segment("engine", 3000), segment("torch", 1, "why"), segment("engine", 1000))
    )
    large, tiny, small = (patch.get_width() for patch in figure.axes[0].patches)
    assert 2.8 < large / small < 3.1
    assert tiny > 0.01


def test_only_segments_with_a_gradient_are_marked():
    figure = partition_map(document(segment("engine", 5), segment("torch", 5, "why", needs_grad=True)))
    assert [patch.get_x() for patch in figure.axes[0].patches] == [0, 0.5, 0.5]


def test_a_users_text_is_never_read_as_mathematics():
    odd = r"$\nonsense{$"
    partition_map({**document(segment("torch", 1, odd)), "case": odd}).savefig(io.BytesIO(), format="png")


def test_drawing_needs_no_torch():
    check = "import sys, gradgauge.report.partition_map; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0
