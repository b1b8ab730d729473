"""Submits Slurm jobs whose workers join a running service, and prints the jobs' ids.

    python workers/slurm.py tls://HOST:8786 --credentials ~/worker --cores 16 --memory 64GiB

The nodes need this Python and the credentials at the same paths. What is not given here, such as
`job-script-prologue` or `log-directory`, comes from `jobqueue.slurm` in Dask's configuration.
"""

import argparse
import asyncio
import os
import shlex
import sys

import dask.config
from dask_jobqueue.slurm import SLURMJob


class WorkerJob(SLURMJob):
    """SLURMCluster would start a scheduler of its own, and SLURMJob plain Dask workers."""

    def __init__(self, options: argparse.Namespace) -> None:
        directives = list(dask.config.get("jobqueue.slurm.job-extra-directives") or [])
        directives += [f"--gres=gpu:{options.gpus}"] if options.gpus else []
        super().__init__(
            options.address,
            job_name="hybridsched",
            cores=options.cores,
            memory=options.memory,
            walltime=options.walltime,
            queue=options.partition,
            account=options.account,
            job_extra_directives=directives,
        )
        python = dask.config.get("jobqueue.slurm.python", None) or sys.executable
        command = [python, "-P", "-m", "hybridsched", "worker", options.address]
        # Also with 0, since a node that does not confine its jobs shows them all its GPUs.
        command += ["--gpus", str(options.gpus)]
        for flag, folder in (
            ("--credentials", options.credentials),
            ("--profiles", options.profiles),
        ):
            command += [flag, os.path.abspath(folder)] if folder else []
        # dask-jobqueue's `worker_command` would add the flags of `dask worker`.
        self._command_template = f"exec {shlex.join(command)}"


def parser() -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = made.add_argument
    add("address", help="the service's scheduler, such as tls://HOST:8786")
    add("--credentials", help="a copy of the service's credentials/worker folder")
    add("--jobs", type=int, default=1, help="how many to submit; each is on one node")
    add("--cores", type=int, help="of each job")
    add("--memory", help="of each job, such as 64GiB")
    add("--gpus", type=int, default=0, help="of each job")
    add("--walltime", help="such as 04:00:00")
    add("--partition")
    add("--account")
    add("--profiles", help="a folder of worker profiles")
    add("--print", action="store_true", help="show the job script, and submit nothing")
    return made


async def submit(options: argparse.Namespace) -> None:
    for _ in range(options.jobs):
        await (job := WorkerJob(options)).start()
        print(job.job_id, flush=True)


def main() -> None:
    options = (reader := parser()).parse_args()
    # A job could wait for hours before it failed for one of these.
    if options.address.startswith("http"):
        reader.error(f"{options.address} is for users; workers join tls://HOST:8786")
    if options.address.startswith("tls://") and not options.credentials:
        reader.error(f"{options.address} needs --credentials")
    if options.credentials and not os.access(f"{options.credentials}/cluster.pem", os.R_OK):
        reader.error(f"{options.credentials}/cluster.pem is missing or cannot be read")
    for name in ("cores", "memory"):
        if not (getattr(options, name) or dask.config.get(f"jobqueue.slurm.{name}")):
            reader.error(f"give --{name}, or set jobqueue.slurm.{name}")
    try:
        if options.print:
            print(WorkerJob(options).job_script(), end="")
        else:
            asyncio.run(submit(options))
    except (OSError, RuntimeError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
