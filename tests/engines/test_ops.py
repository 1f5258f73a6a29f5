import subprocess
import sys

WITHOUT_OPS = """
import importlib, sys, torch, torch._dynamo, gradgauge

class Lacking:
    def __getattr__(self, name, whole=torch.ops.aten):
        if sys._getframe(1).f_globals["__name__"].startswith("gradgauge"):
            raise AttributeError(name)
        return getattr(whole, name)

torch.ops.aten = Lacking()
for name in "joint hybrid deploying.dry_run.flow engines.decompositions engines.tensorrt.faults".split():
    importlib.import_module(f"gradgauge.{name}")
"""


def test_no_import_needs_any_aten_op():
    subprocess.run([sys.executable, "-c", WITHOUT_OPS], check=True)
