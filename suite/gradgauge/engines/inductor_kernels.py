"""Compiles a graph's C++ kernels together, where Inductor would start the compiler once for each.

Most of a small kernel's build is spent on the headers and templates that all of them share.
"""

import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

from gradgauge.engines.inductor_errors import raising

_WORTH_A_THREAD = 50_000  # characters of source
_UNSCOPED = 'extern "C"'
_INCLUDE = re.compile(r"^#include .*$", re.MULTILINE)


class _Kernel(NamedTuple):
    types: tuple[str, ...]
    source: str


@contextmanager
def kernels_together() -> Iterator[None]:
    """A module of Inductor's names each of its kernels, and then waits for them with its globals."""
    from torch._inductor.async_compile import AsyncCompile

    thread, compile_one, wait = threading.get_ident(), AsyncCompile.cpp_pybinding, AsyncCompile.wait

    def note(pool: Any, types: list[str], source: str) -> Any:
        is_ours = threading.get_ident() == thread
        return _Kernel(tuple(types), source) if is_ours else compile_one(pool, types, source)

    def compile_all(pool: Any, scope: dict[str, Any]) -> None:
        noted = {name: kernel for name, kernel in scope.items() if isinstance(kernel, _Kernel)}
        built = dict(_built(list(dict.fromkeys(noted.values())), pool.submit))
        scope.update({name: built[kernel] for name, kernel in noted.items()})
        wait(pool, scope)

    with patch.multiple(AsyncCompile, cpp_pybinding=note, wait=compile_all):
        yield


def _built(kernels: Sequence[_Kernel], submit: Callable[..., Any]) -> Iterator[tuple[_Kernel, Any]]:
    from torch._inductor.async_compile import get_compile_threads

    by_length, threads = sorted(kernels, key=lambda kernel: -len(kernel.source)), get_compile_threads()
    count = min(threads, len(kernels), 1 + sum(len(kernel.source) for kernel in kernels) // _WORTH_A_THREAD)
    shares = [by_length[first::count] for first in range(count)]
    started = [_start(share, submit if count > 1 else None) for share in shares]
    for share, finish in zip(shares, started, strict=True):
        for number, kernel in enumerate(share):
            yield kernel, getattr(finish()(number), f"kernel_{number}")


def _start(kernels: Sequence[_Kernel], submit: Callable[..., Any] | None) -> Callable[[], Any]:
    """Each kernel keeps Inductor's bindings as a module, which the library's one function makes by number."""
    from torch._inductor.codecache import CppPythonBindingsCodeCache as Bindings

    class Library(Bindings):
        call_entry_function = "return modules[{}]();"

    code, modules = "", ""
    for number, (types, source) in enumerate(kernels):
        arguments = (f"parse_arg<{x.replace('const ', '')}>(args, {n})" for n, x in enumerate(types))
        bindings = Bindings.suffix_template.format(
            arg_len=len(types),
            call_entry_func=Bindings.call_entry_function.format(", ".join(arguments)),
            entry_func=f"kernel_{number}",
            extra_parse_arg="",
        )
        code += f"namespace scope_{number} {{\n{raising(source).replace(_UNSCOPED, '')}{bindings}}}\n"
        modules += f"scope_{number}::PyInit_kernel_{number},"
    includes = dict.fromkeys(_INCLUDE.findall(code))
    lines = [*includes, _INCLUDE.sub("", code), f"static PyObject* (*modules[])() = {{{modules}}};"]
    return Library.load_pybinding_async(["int64_t"], "\n".join(lines), submit_fn=submit)
