"""The C++ with which an AOTInductor package checks its inputs.

Inductor's own checks run only if a variable is set. They skip symbolic strides, and bound each size alone,
so a package would read past the shorter of two inputs that were traced with one size.
The private names here are tried on torch 2.8, 2.11, 2.13 and 2.16.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import sympy

from gradgauge.base import compat
from gradgauge.deploying.exporting.sizes import ServedSizes, computed

_INFIX = {"Add": "+", "Sub": "-", "Mul": "*", "Div": "/", "And": "&&", "Or": "||", "Equal": "=="}
_INFIX |= {"Less": "<", "LessOrEqual": "<=", "Greater": ">", "GreaterOrEqual": ">="}
_FUNCTIONS = {"Not": "!", "Min": "std::fmin", "Max": "std::fmax"}
_BEFORE = """
#define getenv(name) "1"
#define __check_inputs_outputs check_as_inductor_does
"""
_AFTER = """
#undef __check_inputs_outputs
#undef getenv

static void require(bool holds, const char* message) {{
    if (!holds) throw std::runtime_error(message);
}}

static double size_of(AtenTensorHandle input, int64_t dim) {{
    return ConstantHandle(input).sizes()[dim];
}}

static int64_t rank_of(AtenTensorHandle input) {{
    int64_t rank;
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_dim(input, &rank));
    return rank;
}}

static bool is_dense(AtenTensorHandle input) {{
    ConstantHandle tensor(input);
    int64_t step = 1;
    for (int64_t dim = rank_of(input) - 1; dim >= 0; step *= tensor.sizes()[dim--]) {{
        if (tensor.sizes()[dim] > 1 && tensor.strides()[dim] != step) return false;
    }}
    return true;
}}

static void __check_inputs_outputs(AtenTensorHandle* inputs, AtenTensorHandle* outputs) {{
    {ranks}
    {sizes}
    check_as_inductor_does(inputs, outputs);
    {strides}
}}
"""


class InputChecks:
    """`sizes` gains what Inductor assumes while the package is built."""

    def __init__(self, sizes: ServedSizes, input_names: Sequence[str]) -> None:
        self.sizes, self._names = sizes, input_names

    @contextmanager
    def generated(self) -> Iterator[None]:
        from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu
        from torch._inductor.graph import GraphLowering
        from torch._inductor.virtualized import V

        generate, codegen = CppWrapperCpu.generate_input_output_runtime_checks, GraphLowering.codegen

        def with_ours(wrapper: Any) -> None:
            wrapper.prefix.splice(_BEFORE)
            generate(wrapper)
            wrapper.prefix.splice(self._source(V.graph))

        def unguarded(graph: Any) -> Any:
            """The CPU's code generator guards on sizes only to tune loops, which hold for any size."""
            is_on_cpu = set(graph.device_types) <= {"cpu"}
            with graph.sizevars.shape_env.suppress_guards() if is_on_cpu else nullcontext():
                return codegen(graph)

        with (
            patch.object(CppWrapperCpu, generate.__name__, with_ours),
            patch.object(GraphLowering, codegen.__name__, unguarded),
        ):
            yield

    def _source(self, graph: Any) -> str:
        """`sizevars` has the shape environment, as a fake mode does."""
        shapes = [tensor.get_size() for tensor in graph.graph_inputs.values()]
        settled = graph.sizevars.shape_env.replace
        formulas = {
            (n, dim): settled(sympy.sympify(shapes[n][dim])) for n, dim in self.sizes.dimensions.values()
        }
        self.sizes = self.sizes.narrowed(formulas, map(settled, compat.assumptions(graph.sizevars)))
        inputs = [(f"inputs[{n}]", name, len(shapes[n])) for n, name in enumerate(self._names)]
        return _AFTER.format(
            ranks=_required(
                {f"rank_of({x}) == {rank}": f"{name}.dim() == {rank}" for x, name, rank in inputs}
            ),
            sizes=_required(
                {computed(fact, self._leaf, _applied): self.sizes.spelt(fact) for fact in self.sizes.facts}
            ),
            strides=_required({f"is_dense({x})": f"{name}.is_contiguous()" for x, name, _ in inputs}),
        )

    def _leaf(self, part: sympy.Symbol | float) -> str:
        if isinstance(part, float):
            return f"({part!r})"
        return "size_of(inputs[{}], {})".format(*self.sizes.dimensions[part])


def _applied(op: str, *operands: str) -> str:
    if op in _INFIX:
        return f"({f' {_INFIX[op]} '.join(operands)})"
    return f"{_FUNCTIONS.get(op, f'std::{op.lower()}')}({', '.join(operands)})"


def _required(conditions: dict[str, str]) -> str:
    return " ".join(
        f"require({code}, {json.dumps(f'This file needs {said}')});" for code, said in conditions.items()
    )
