"""What a compiled extension reads can have no guard, so a call that runs one is eager's."""

import functools
import importlib
import subprocess
import sys
import sysconfig
from unittest.mock import Mock

import pytest
import torch
from torch.jit._script import script as jit_script

from gradgauge.joint import compile

EXTENSION = """
#include <Python.h>
static double gain;
double read_gain(void) { return gain; }
static PyObject* get(PyObject* self, PyObject* none) { return PyFloat_FromDouble(gain); }
static PyObject* set(PyObject* self, PyObject* new) { gain = PyFloat_AsDouble(new); Py_RETURN_NONE; }
static PyMethodDef methods[] = {{"get", get, METH_NOARGS}, {"set", set, METH_O}, {NULL}};
static PyObject* level(PyObject* self, void* none) { return PyFloat_FromDouble(gain); }
static PyGetSetDef fields[] = {{"level", level}, {NULL}};
static PyTypeObject Meter = {
    PyVarObject_HEAD_INIT(NULL, 0) "gains.Meter", sizeof(PyObject),
    .tp_flags = Py_TPFLAGS_BASETYPE, .tp_new = PyType_GenericNew, .tp_getset = fields};
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "gains", NULL, -1, methods};
PyMODINIT_FUNC PyInit_gains(void) {
    PyObject* made = PyModule_Create(&module);
    PyModule_AddType(made, &Meter);
    return made;
}
"""
LIBRARY = """
import ctypes, functools, gains

shared = ctypes.CDLL(gains.__file__)
shared.read_gain.restype = ctypes.c_double

def by_name(x):
    return x * gains.get()

def by_ctypes(x):
    return x * shared.read_gain()

def by_property(x):
    return x * gains.Meter().level

def by_late_import(x):
    from gains import Meter
    return x * Meter().level

METERS = {"main": gains.Meter}

def by_table(x):
    return x * METERS["main"]().level

class Scale:
    meter = gains.Meter

    def __call__(self, x):
        return x * self.meter().level

factor = 1.0

def by_imported_setting(x):
    from scaling import factor
    return x * factor

def for_any_python(x):
    return x * 2 if factor else only_on_another_python(x)

@functools.cache
def first_gain():
    return gains.get()

def once(x):
    return x * first_gain()
"""
X = torch.ones(2)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("extension") / "site-packages"
    folder.mkdir()
    (folder / "scaling.py").write_text(LIBRARY)
    command = ["cc", "-shared", "-fPIC", f"-I{sysconfig.get_path('include')}", "-xc", "-", "-o", "gains.so"]
    subprocess.run(command, input=EXTENSION, text=True, cwd=folder, check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield importlib.import_module("gains"), importlib.import_module("scaling")
    del sys.modules["gains"], sys.modules["scaling"]


def imported_late(x):
    import gains

    return x * gains.Meter().level


def readers(gains, scaling):
    bound, shared, meter, name = functools.partial(gains.get), scaling.shared, gains.Meter, "Meter"
    derived = type("Derived", (meter,), {})
    return {
        "function": (lambda x: x * gains.get(), "gains"),
        "partial": (lambda x: x * bound(), "bound"),
        "ctypes": (lambda x: x * shared.read_gain(), "shared"),
        "property": (lambda x: x * gains.Meter().level, "gains"),
        "class": (lambda x: x * meter().level, "meter"),
        "subclass": (lambda x: x * derived().level, "derived"),
        "computed name": (lambda x: x * getattr(gains, name)().level, "gains"),
        "late import": (imported_late, "Meter"),
        "library": (scaling.by_name, "gains"),
        "library with ctypes": (scaling.by_ctypes, "ctypes"),
        "library with property": (scaling.by_property, "gains"),
        "library with late import": (scaling.by_late_import, "gains"),
        "library with table": (scaling.by_table, "gains"),
        "library with class attribute": (scaling.Scale(), "gains"),
    }


@pytest.mark.parametrize("way", readers(*[Mock(Meter=object)] * 2))
def test_a_change_inside_an_extension_shows_at_once(installed, way):
    fn, name = readers(*installed)[way]
    compiled = compile(fn, "eager")
    with pytest.warns(RuntimeWarning, match=rf"in eager.*assume_constant=\['{name}'\]"):
        for gain in (2.0, 3.0, 4.0):
            installed[0].set(gain)
            assert compiled(X).tolist() == [gain, gain]
    declared = compile(fn, "eager", assume_constant=[name], fullgraph=True)
    assert declared(X).tolist() == [4, 4] and declared.stats.forward_runs == 1


def test_an_extension_that_is_not_run_or_only_fills_a_cache_costs_nothing(installed):
    gains, scaling = installed
    gains.set(2.0)
    model = torch.nn.Identity()
    model.unused = gains.get
    assert compile(lambda x: scaling.once(model(x)), "eager", fullgraph=True)(X).tolist() == [2, 2]


def test_a_setting_that_a_library_imports_inside_a_function_is_guarded(installed, monkeypatch):
    compiled = compile(installed[1].by_imported_setting, "eager", fullgraph=True)
    for factor in (2.0, 3.0):
        monkeypatch.setattr(installed[1], "factor", factor)
        assert compiled(X).tolist() == [factor, factor]


def test_a_library_may_name_a_variable_that_it_has_not_defined(installed):
    assert compile(installed[1].for_any_python, "eager", fullgraph=True)(X).tolist() == [2, 2]


def leaky(x: torch.Tensor) -> torch.Tensor:
    return torch.ops._test.leaky_relu(x, 0.5)  # torch's own sample of a composite op in C++


@pytest.mark.parametrize("scripted", [False, True])
def test_a_composite_op_in_cpp_is_traced_only_if_it_is_vouched_for(scripted, in_eager):
    fn = jit_script(leaky) if scripted else leaky
    assert in_eager(compile(fn, "eager"), -X, because="C\\+\\+ code of _test::leaky_relu").tolist() == [
        -0.5,
        -0.5,
    ]
    assert compile(fn, "eager", assume_constant=["_test"], fullgraph=True)(-X).tolist() == [-0.5, -0.5]
