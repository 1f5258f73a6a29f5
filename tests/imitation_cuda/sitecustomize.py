"""Loads the imitation around the import of torch. Its hooks must be there before torch asks for them."""

import ctypes
import sys
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path


class TorchLoader(SourceFileLoader):
    def exec_module(self, module):
        library = ctypes.CDLL(str(Path(__file__).with_name("device.so")), ctypes.RTLD_GLOBAL)
        super().exec_module(module)
        library.register_kernels()
        __import__("python_side")

    @classmethod
    def find_spec(cls, name, path, target=None):
        if name != "torch":
            return None
        spec = PathFinder.find_spec(name, path)
        spec.loader = cls(name, spec.origin)
        return spec


sys.meta_path.insert(0, TorchLoader)
