"""Which packages an environment installs, and which of the user's own it keeps."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from packaging.version import InvalidVersion, Version

from gradgauge.base.util.packages import ENGINE_LIBRARIES, Package, with_requirements
from gradgauge.errors import UsageError
from gradgauge.runner.releases import index
from gradgauge.runner.releases.index import NoSolution, Pin, Unreachable
from gradgauge.runner.releases.release import Release

# Built against the torch of its own number, which its metadata no longer says.
_NUMBERED_LIKE_TORCH = "torchaudio"

Packages = Mapping[str, Package]


@dataclass
class Plan:
    """An environment is the running one, without what it hides and with what it installs."""

    torch: str
    installs: dict[str, str] = field(default_factory=dict)
    hides: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def public(version: str) -> str:
    """Without the build's label, such as +cpu."""
    return version.partition("+")[0]


def version_for(release: Release, own: Packages) -> str:
    """The running torch stands for its release, unless a later version of that is known to exist."""
    running = own["torch"].version
    is_running = release.admits(running)
    if is_running and not release.is_series:
        return running
    try:
        found = index.newest(f"torch{release.specifier}")
    except (NoSolution, Unreachable) as reason:
        if is_running:
            return running
        if isinstance(reason, Unreachable):
            raise
        raise NoSolution(f"There is no torch {release} for this Python and machine. {reason}") from None
    if not release.admits(found):
        raise UsageError(f"uv's settings replace torch {release} with {found}. Remove that override.")
    return running if is_running and Version(public(found)) <= Version(public(running)) else found


def for_release(release: Release, own: Packages) -> Plan:
    return _around(Plan(version_for(release, own)), {}, own)


def for_record(torch: Release, recorded: Mapping[str, str], own: Packages, *, absent: list[str]) -> Plan:
    """As near to the recorded versions as the index allows. `absent` were not installed then."""
    try:
        version = version_for(torch, own)
    except NoSolution:  # a build such as +cpu, which only its own index has
        version = version_for(Release(Version(torch.version.public)), own)
    plan = Plan(version, hides=[name for name in ENGINE_LIBRARIES if name in own and name in absent])
    differing = {name: at for name, at in recorded.items() if name not in own or own[name].version != at}
    if differing and not index.has(differing):
        options = {name: dict.fromkeys((at, public(at))) for name, at in differing.items()}
        found = {name: next((at for at in ats if index.has({name: at})), "") for name, ats in options.items()}
        differing = {name: at for name, at in found.items() if at}
    plan.installs = differing
    return _around(plan, recorded, own)


def _around(plan: Plan, recorded: Mapping[str, str], own: Packages) -> Plan:
    """Add torch with what it needs, and each package of the user's that must follow it."""
    if plan.torch == own["torch"].version:
        return plan
    preferred = {name: each.version for name, each in own.items() if _is_version(each.version)} | {**recorded}
    wanted = [f"torch=={plan.torch}"]
    options: list[str] = []
    pins = index.resolve(wanted, preferred=preferred)
    plan.hides += sorted(_only_for_torch(own) - set(recorded))
    settled = {"gradgauge", *plan.installs, *plan.hides, *recorded}
    while clash := next(_clashes(pins, own, settled), None):
        package, other = clash
        settled.add(package.name)
        follower = _follower(package, plan.torch, own["torch"].version)
        only_wheels = ["--only-binary", package.name]
        found: dict[str, Pin] = {}
        # A private package's name may be a stranger's on the index.
        if not package.is_editable and index.has({package.name: public(package.version)}):
            with suppress(NoSolution):
                others = {name: at for name, at in preferred.items() if name != package.name}
                found = index.resolve([*wanted, follower], *options, *only_wheels, preferred=others)
        # A version that needs nothing fits any torch, but is only a placeholder for the name.
        if found and (package.name in found[other].needed_by or package.name == _NUMBERED_LIKE_TORCH):
            pins, wanted, options = found, [*wanted, follower], [*options, *only_wheels]
            preferred[package.name] = found[package.name].version
            continue
        is_left_out = other == "torch" and package.is_compiled and not package.is_editable
        plan.hides += [package.name] * is_left_out
        plan.notes.append(
            f"No version of {package.name} was found that fits {other} {pins[other].version}, so "
            + ("it is left out." if is_left_out else f"your {package.version} is used as it is.")
        )
    editable = {name for name in pins if name in own and name != "torch" and own[name].is_editable}
    plan.installs = {name: pin.version for name, pin in pins.items() if name not in editable} | plan.installs
    return plan


def _is_version(text: str) -> bool:
    try:
        Version(text)
    except InvalidVersion:
        return False
    return True


def _clashes(pins: Mapping[str, Pin], own: Packages, settled: set[str]) -> Iterator[tuple[Package, str]]:
    """Each package that stays the user's own, with the name of a new one that it does not accept."""
    torch = Version(pins["torch"].version)
    for name, package in own.items():
        if name in pins or name in settled or not _is_version(package.version):
            continue
        if name == _NUMBERED_LIKE_TORCH and Version(package.version).release[:2] > torch.release[:2]:
            yield package, "torch"
        for needed in sorted(package.requirements(), key=lambda needed: needed.name != "torch"):
            pin = pins.get(needed.name)
            is_new = pin and (needed.name not in own or own[needed.name].version != pin.version)
            if pin and is_new and not needed.specifier.contains(pin.version, prereleases=True):
                yield package, needed.name


def _follower(package: Package, torch: str, running: str) -> str:
    """It moves the way that torch does. The other way lie versions that only fail to state a limit."""
    new = Version(public(torch))
    if package.name == _NUMBERED_LIKE_TORCH:
        return f"{package.name}<{new.major}.{new.minor + 1}"
    return f"{package.name}{'>=' if new > Version(public(running)) else '<='}{public(package.version)}"


def _only_for_torch(own: Packages) -> set[str]:
    """The running torch's compiled libraries, such as CUDA's and Triton, which another must not find."""
    torchs = with_requirements(["torch"], own)
    others = {name: package for name, package in own.items() if name != "torch"}
    unshared = torchs - with_requirements(own.keys() - torchs, others)
    return {name for name in unshared if own[name].is_compiled}
