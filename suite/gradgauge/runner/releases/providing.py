"""From a request to environments that are ready. Every download is announced before the first one starts."""

import json
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any

from gradgauge.base.util.files import replace_file
from gradgauge.base.util.packages import ENGINE_LIBRARIES, installed
from gradgauge.errors import UsageError
from gradgauge.results.rows import local_packages_of, packages_of
from gradgauge.runner.releases import index, planning
from gradgauge.runner.releases.building import Build, cache_folder, digest
from gradgauge.runner.releases.environment import Environment
from gradgauge.runner.releases.planning import Packages, Plan
from gradgauge.runner.releases.release import Release, parse_releases

_PIN = re.compile(r"[a-z0-9][a-z0-9-]*==[0-9][\w.!+-]*", re.ASCII)
_MOST_NAMED = 4


def provide(releases: Sequence[Release]) -> dict[Release, Environment]:
    own = installed()
    with _in_cache():
        builds = [_build(str(each), partial(planning.for_release, each, own), own) for each in releases]
        return dict(zip(releases, _environments(builds), strict=True))


def provide_recorded(records: Sequence[Mapping[str, Any]]) -> list[Environment]:
    """For each `environment` of a results file. An older one records torch alone."""
    own, builds = installed(), []
    with _in_cache():
        for record in records:
            listed = packages_of(record)
            # The index knows PyPI's 2.8.0 by that name, while it calls itself 2.8.0+cu128.
            torch = parse_releases(listed.get("torch") or record.get("torch"))[0]
            # A local package's name may be a stranger's on the index, and only a plain pin may reach uv.
            local = ("torch", "gradgauge", *local_packages_of(record))
            pins = {
                name: at
                for name, at in listed.items()
                if name not in local and _PIN.fullmatch(f"{name}=={at}")
            }
            absent = [name for name in ENGINE_LIBRARIES if listed and name not in listed]
            plan = partial(planning.for_record, torch, pins, own, absent=absent)
            builds.append(_build([str(torch), pins, absent], plan, own))
        return _environments(builds)


@contextmanager
def _in_cache() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"Cannot build an environment: {error}. Free some space, or set GRADGAUGE_CACHE_DIR."
        ) from None


def _tell(sentence: str) -> None:
    print(sentence, file=sys.stderr, flush=True)


def _build(request: object, plan: Callable[[], Plan], own: Packages) -> Build:
    """The plan is kept, so that an environment that was built once needs no network."""
    name = f".plan-{digest(request, sorted(each.info for each in own.values()))}.json"
    try:
        build = Build(plan(), own)
    except index.Unreachable as reason:
        kept = cache_folder() / name
        if not kept.exists() or (build := Build(Plan(**json.loads(kept.read_bytes())), own)).must_install:
            raise UsageError(f"The package index is needed, and cannot be reached. {reason}") from None
        _tell(f"torch {build.plan.torch}: the package index cannot be reached, so this is as last built.")
        return build
    if not build.is_running_environment:
        replace_file(cache_folder() / name, json.dumps(asdict(build.plan)).encode())
    return build


def _size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{max(count / 1e6, 0.1):.1f} MB"


def _announcement(build: Build) -> str:
    installs, own = build.plan.installs, build.own
    sizes = index.download_bytes(installs)
    # First come torch and whatever replaces a package of the user's, which is always named.
    changed = [name for name, at in installs.items() if name in own and own[name].version != at]
    ranked = sorted(installs, key=lambda name: (name != "torch", name not in changed, -sizes.get(name, 0)))
    named = [f"{name} {installs[name]}" for name in ranked[: max(_MOST_NAMED, len(changed))]]
    more = f" and {len(installs) - len(named)} more" if len(installs) > len(named) else ""
    total = f", {_size(sum(sizes.values()))} in all" if len(sizes) == len(installs) else ""
    return f"uv will download what its cache lacks of {', '.join(named)}{more}{total}."


def _environments(builds: Sequence[Build]) -> list[Environment]:
    for build in builds:
        for sentence in (*([_announcement(build)] if build.must_install else []), *build.plan.notes):
            _tell(f"torch {build.plan.torch}: {sentence}")
    environments = []
    for build in builds:
        if build.must_install:
            _tell(f"torch {build.plan.torch}: installing into {build.packages}")
        environments.append(build.environment())
    return environments
