"""Reads this process's task in a cluster from the environment variable TF_CONFIG.

TF_CONFIG is JSON, such as:

    {"cluster": {"chief": ["a:2220"], "ps": ["b:2220"]}, "task": {"type": "ps", "index": 0}}

Each `RunConfig` reads it once, as it is made. A cluster has exactly one chief, which may be called
"master". Nothing here needs TensorFlow or the network.
"""

from __future__ import annotations

import difflib
import json
import os
import re
from collections.abc import Mapping

from inputfns.errors import InputError, listed, suggest
from inputfns.support.user_warnings import warn
from inputfns.support.versioned_json import JsonObject

Jobs = Mapping[str, list[str]]

_CHIEFS = ("chief", "master")
_TRAINERS = (*_CHIEFS, "worker")
_JOBS = (*_TRAINERS, "ps", "evaluator")


def task_names(jobs: Jobs, kinds: tuple[str, ...] = _TRAINERS) -> list[str]:
    """Return names such as "worker 0" for the jobs `kinds`, by default chief and workers."""
    return [f"{job} {index}" for job in kinds for index in range(len(jobs.get(job, ())))]


def read_tf_config() -> dict[str, object]:
    """Return the attributes that TF_CONFIG gives to a `RunConfig`.

    Those left out keep the defaults of a lone process. `global_id_in_cluster` numbers the chief
    first, then the other jobs by name, and the parameter servers last. With a chief, two workers
    and a ps, worker 1 gets 2 and the ps gets 3. An evaluator gets no number and no jobs.
    """
    try:
        tf_config = json.loads(os.environ.get("TF_CONFIG") or "{}")
    except ValueError:
        tf_config = None
    if not isinstance(tf_config, dict):
        raise InputError("TF_CONFIG is not a JSON object.", "Correct it or unset it.")
    attributes = {
        "model_dir": tf_config.get("model_dir"),
        "service": tf_config.get("service"),
        "evaluation_master": tf_config.get("eval_session_master", ""),
    }
    if not tf_config.get("cluster"):
        if tf_config.get("task") and _task(tf_config) != ("worker", 0):
            raise InputError('TF_CONFIG has a "task" but no "cluster".', "Add one, or unset it.")
        return attributes
    jobs, (job, index) = _jobs(tf_config["cluster"]), _task(tf_config)
    attributes |= {"task_type": job, "task_id": index, "is_chief": job in _CHIEFS}
    if job == "evaluator":
        if "master" in jobs:
            raise InputError(
                "TF_CONFIG has an evaluator and a master, which evaluates too.",
                'Rename "master" to "chief".',
            )
        return attributes | {"global_id_in_cluster": None, "num_worker_replicas": 0}
    other_jobs = sorted(jobs.keys() - {*_CHIEFS, "ps", "evaluator"})
    everyone = task_names(jobs, (*_CHIEFS, *other_jobs, "ps"))
    if f"{job} {index}" not in everyone:
        raise InputError(
            f"TF_CONFIG's task is {job} {index}, but its cluster has only {listed(everyone)}.",
            "Indexes start at 0.",
        )
    own_server = f"grpc://{jobs[job][index]}" if len(everyone) > 1 else ""
    return attributes | {
        "_jobs": jobs,
        "global_id_in_cluster": everyone.index(f"{job} {index}"),
        "num_worker_replicas": len(task_names(jobs)),
        "num_ps_replicas": len(jobs.get("ps", ())),
        "master": tf_config.get("session_master", own_server),
    }


def _jobs(cluster: object) -> Jobs:
    """Check TF_CONFIG's "cluster", and return the addresses of each job that has any."""
    if not isinstance(cluster, dict):
        raise InputError('TF_CONFIG\'s "cluster" must map jobs to lists of "host:port".')
    jobs = {}
    for job, addresses in cluster.items():
        if job not in _JOBS and difflib.get_close_matches(job, _JOBS):
            warn(
                f"TF_CONFIG's cluster has a job {job!r}, which takes no part in training. "
                + suggest(job, _JOBS)
            )
        # A job may be a dict from each index to its address.
        if isinstance(addresses, dict) and set(addresses) == set(map(str, range(len(addresses)))):
            addresses = [addresses[str(index)] for index in range(len(addresses))]
        if not isinstance(addresses, list) or not all(map(_is_address, addresses)):
            raise InputError(
                f'TF_CONFIG\'s job {job!r} must be a list of "host:port", not {addresses!r}.'
            )
        jobs[job] = addresses
    if (chiefs := len(task_names(jobs, _CHIEFS))) != 1:
        raise InputError(
            f'TF_CONFIG\'s cluster must have one "chief" (or "master"), and has {chiefs}.',
            'List one trainer under "chief", and the others under "worker".',
        )
    # Port 0 stands for any free port, so several tasks may name it.
    addresses = [each for tasks in jobs.values() for each in tasks if not each.endswith(":0")]
    if shared := sorted({address for address in addresses if addresses.count(address) > 1}):
        raise InputError(f"TF_CONFIG gives {listed(shared)} to several tasks.", "Give each a port.")
    return {job: each for job, each in jobs.items() if each}


def _is_address(address: object) -> bool:
    match = isinstance(address, str) and re.fullmatch(r"[^/\s]+:([0-9]+)", address)
    return bool(match and int(match[1]) < 2**16)


def _task(given: JsonObject) -> tuple[str, int]:
    """Check the "task" of the parsed TF_CONFIG `given`, and return its job and its index."""
    task = given.get("task")
    job, index = (task.get("type"), task.get("index")) if isinstance(task, dict) else (None, None)
    if not isinstance(job, str) or not re.fullmatch("[0-9]+", str(index)):
        raise InputError(
            f'TF_CONFIG\'s "task" must be like {{"type": "worker", "index": 0}}, not {task!r}.'
        )
    if job not in _JOBS and job not in (given.get("cluster") or ()):
        raise InputError(f"TF_CONFIG's task has the type {job!r}.", suggest(job, _JOBS))
    return job, int(str(index))
