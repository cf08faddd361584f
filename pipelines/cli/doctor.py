"""`dask-strata doctor`: what each process has installed, and what to do about any fault in it."""

import asyncio
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from itertools import chain
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from dask_strata import __version__
from dask_strata.extras import install_command, pip_install, requirements_of
from dask_strata.graphs.probing import make_probe
from dask_strata.graphs.run import device_setting
from dask_strata.pipelines.cli.common import Result, table_lines
from dask_strata.pipelines.cli.exits import FAILED
from dask_strata.pipelines.clusters.profiles import Scheduler
from dask_strata.pipelines.clusters.session import Session
from dask_strata.pipelines.views.text import counted

US = "dask-strata"
EXTRAS = ("train", "h5ad", "delta", "notebook", "demo", "cuda", "cudf")
#: Their objects travel between processes, so their versions must agree.
SHARED = (US, "dask", "distributed", "numpy", "pandas", "pyarrow", "scipy", "torch")
#: Extras that tasks use, as against those that only the client does.
ON_WORKERS = ("train", "h5ad")
_AFTER_A_FAILED_CHECK = {
    "cpu": "Install dask-strata and torch again.",
    "cuda": "Check the driver and the extra cuda, or set strata.device to cpu.",
}
Facts = Mapping[str, Any]


@dataclass(frozen=True)
class Problem:
    where: str
    what: str
    mend: str


def doctor(session: Session) -> Result:
    needs = requirements()
    names = [US, *(need.name for group in needs.values() for need in group)]
    probe = make_probe(names, device_setting())
    processes = {"client": asyncio.run(probe(runs_tasks=True))}
    if session.profile and isinstance(session.profile[0], Scheduler):
        # That a cluster has no workers is a finding, and no reason to wait.
        profile, home = session.profile
        session.profile = profile.model_copy(update={"wait_for_workers": 0}), home
    with session.working() as client:
        if client is not None:
            processes["scheduler"] = client.run_on_scheduler(probe, runs_tasks=False)
            processes |= client.run(probe, runs_tasks=True)
    for facts in processes.values():
        facts["extras"] = {e: all(facts["packages"][n.name] for n in needs[e]) for e in EXTRAS}
    problems = list(find_problems(processes, needs, device_setting()))
    complaint = (FAILED, f"Found {counted(len(problems), 'problem')}.") if problems else None
    found = {"processes": processes, "problems": [asdict(problem) for problem in problems]}
    return Result(found, _lines(processes, problems), complaint)


def requirements() -> dict[str, list[Requirement]]:
    """What the core (under "") and each extra need, from the package's own metadata."""
    needs = {extra: list(requirements_of(extra)) for extra in ("", *EXTRAS)}
    for need in chain.from_iterable(needs.values()):
        need.name = canonicalize_name(need.name)
    return needs


def find_problems(
    processes: Mapping[str, Facts], needs: Mapping[str, list[Requirement]], device: str
) -> Iterator[Problem]:
    client = processes["client"]
    workers = [where for where in processes if where not in ("client", "scheduler")]
    if "scheduler" in processes and not workers:
        yield Problem("scheduler", "It has no workers.", "Start one: dask worker ADDRESS")
    for where, facts in processes.items():
        here = where == "client"
        found = [*_unmet(facts, needs, here), *_unlike(facts, client)]
        if where in (workers or ["client"]):
            found += _unready(facts, client, device)
        if not (found or (check := facts["self_check"])["passed"]):
            what = f"The self-check on {check['device']} failed. {check['error']}"
            found = [Problem("", what, _AFTER_A_FAILED_CHECK[check["device"]])]
        yield from (replace(problem, where=where) for problem in found)


def _from_a_clone(*options: str, here: bool = False) -> str:
    """No index has this package."""
    return f"In a clone of {US} {__version__}, run: {pip_install(*options, '.', here=here)}"


def _unmet(facts: Facts, needs: Mapping[str, list[Requirement]], here: bool) -> Iterator[Problem]:
    if not facts["packages"][US]:
        yield Problem("", f"{US} is not installed.", _from_a_clone(here=here))
        return
    for extra, group in needs.items():
        for need in group:
            version, mend = (
                facts["packages"][need.name],
                pip_install(f"{need.name}{need.specifier}", here=here),
            )
            if version is None and not extra:
                yield Problem("", f"{need.name} is not installed.", mend)
            elif version and not need.specifier.contains(version, prereleases=True):
                yield Problem("", f"{need.name} {version} is not {need.specifier}.", mend)


def _unlike(facts: Facts, client: Facts) -> Iterator[Problem]:
    python, wanted = (process["python"].rpartition(".")[0] for process in (facts, client))
    if python != wanted:
        yield Problem("", f"Python is {python}, but {wanted} on the client.", f"Use {wanted}.")
    for name in SHARED:
        # A local label, as in torch's 2.13.0+cpu, tells builds apart and not releases.
        here, there = ((p["packages"][name] or "").partition("+")[0] for p in (facts, client))
        if here and there and here != there:
            mend = _from_a_clone() if name == US else f"pip install {name}=={there}"
            yield Problem("", f"{name} is {here}, but {there} on the client.", mend)


def _unready(facts: Facts, client: Facts, device: str) -> Iterator[Problem]:
    """Faults that matter only where tasks run."""
    for extra in ON_WORKERS:
        if client["extras"][extra] and not facts["extras"][extra]:
            mend = install_command(extra, here=False)
            yield Problem("", f"It lacks the client's extra {extra}.", mend)
    if device == "cuda" and facts["cuda_problem"]:
        what = f"strata.device is cuda, but CUDA cannot be used. {facts['cuda_problem']}"
        yield Problem("", what, "Mend that, or set strata.device to cpu.")
    if facts["gpus"] and not facts["cuda_problem"] and "+cpu" in (facts["packages"]["torch"] or ""):
        yield Problem("", "It has a GPU, but a CPU build of torch.", "Install torch for CUDA.")


def _lines(processes: Mapping[str, Facts], problems: list[Problem]) -> Iterator[str]:
    shown = (US, "dask", "pandas", "torch")
    rows = (
        [
            where,
            facts["python"],
            *(facts["packages"][name] for name in shown),
            len(facts["gpus"]),
            _verdict(facts["self_check"]),
            ",".join(extra for extra, there in facts["extras"].items() if there) or None,
        ]
        for where, facts in processes.items()
    )
    yield from table_lines(["process", "python", *shown, "GPUs", "self-check", "extras"], rows)
    yield ""
    client = processes["client"]
    for extra in (extra for extra, there in client["extras"].items() if not there):
        yield f"The optional extra {extra} is not installed here: {install_command(extra)}"
    if client["gpus"] and client["cuda_problem"]:
        yield f"The GPUs here are not used. {client['cuda_problem']}"
    for problem in problems:
        yield f"Problem on {problem.where}: {problem.what} To mend it: {problem.mend}"
    if not problems:
        yield "No problems found."


def _verdict(check: Facts) -> str:
    return f"{check['device']} {'passed' if check['passed'] else 'failed'}"
