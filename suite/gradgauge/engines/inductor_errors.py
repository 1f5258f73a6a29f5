"""Lets an index that is out of range raise. In Inductor's parallel loops it would abort the process.

No C++ exception may leave an OpenMP block, so each block catches it, and it is thrown again after them.
"""

import re

_REGION = re.compile(r" *#pragma omp parallel(?: num_threads\(\d+\))?")
_SHARED_WORK = re.compile(r" *#pragma omp (?:single|for(?: collapse\((\d+)\))?)")
_DECLARE = "{ std::atomic<bool> failed{false}; std::exception_ptr failure;\n"
_RETHROW = "} if (failure) std::rethrow_exception(failure); }"
# Later loops would read what the failed one left unwritten.
_TRY = "{ if (C10_LIKELY(!failed.load(std::memory_order_relaxed))) try {"
_CATCH = "} catch (...) { if (!failed.exchange(true)) failure = std::current_exception(); } }"


def raising(source: str) -> str:
    """A kernel's source, which Inductor writes with each brace on a line of its own."""
    if "TORCH_CHECK" not in source:
        return source
    lines = source.split("\n")
    changed = list(lines)

    def block(after: int, depth: int = 1) -> tuple[int, int]:
        start = [n for n in range(after, len(lines)) if lines[n].strip() == "{"][depth - 1]
        return start, lines.index(lines[start].replace("{", "}"), start)

    for region in (n for n, line in enumerate(lines) if _REGION.fullmatch(line)):
        first, last = block(region)
        if any("TORCH_CHECK" in line for line in lines[first:last]):
            changed[region], changed[last] = _DECLARE + lines[region], _RETHROW
            for pragma in range(first, last):
                if work := _SHARED_WORK.fullmatch(lines[pragma]):
                    start, end = block(pragma, int(work[1] or 1))
                    changed[start], changed[end] = _TRY, _CATCH
    return "\n".join(changed)
