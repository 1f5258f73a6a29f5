# gradgauge watch found a fault in Net. On step 1, the gradient for bias is off by 50%: 8.78007 at [1], where
# eager has 17.5601.
import sys

from gradgauge import Case

sys.path.append('.')
import torch


class Net(torch.nn.Linear):
    def forward(self, x):
        y = super().forward(x) * args.scale + SHIFT
        return (y + y.detach()) / 2 if torch.compiler.is_dynamo_compiling() else y


def case():
    import importlib
    import types

    import torch

    global SHIFT, args
    _home = sys.modules.setdefault('watched_script', types.ModuleType('watched_script'))
    vars(_home).update({'Net': Net})
    _file = __file__.removesuffix(".py") + ".pt"
    (_given, _globals), _variables, _, _settings, _dtype = torch.load(_file, weights_only=False)
    torch.set_default_dtype(_dtype)
    _variables += [(home, *setting) for home, some in _settings.items() for setting in some.items()]
    for _module, _name, _value in _variables:
        setattr(importlib.import_module(_module), _name, _value)
    SHIFT = _globals['SHIFT']
    args = _globals['args']
    return Case(**_given)


# The calls that compiled, and then the faulty one.
WATCHED_CALLS = [
    {'label': 'step 1', 'example': None, 'numbers': {}, 'autocast': None, 'mode': None},
]
