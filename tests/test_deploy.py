"""The files in deploy/ and workers/. tests/deployed.py states what is substituted to run them."""

import os
import re
import shutil
import socket
import ssl
import subprocess
import sys
import urllib.request
import uuid
from importlib.util import find_spec
from pathlib import Path

import dask.config
import deployed
import pytest
import yaml
from deployed import DEPLOY, REPOSITORY, Command, documents, instructions, names_of, terminate
from serving import long_work

import hybridsched as hs
from hybridsched.runtime import joining
from hybridsched.runtime.launcher import Workers
from hybridsched.service import certificates, tokens
from hybridsched.service.settings import Settings

SCHEDULER = "tls://HOST:8786"
SLURM = [sys.executable, str(REPOSITORY / "workers/slurm.py")]
GUIDE = (REPOSITORY / "docs/operating.md").read_text()

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the deployments are for Linux")
needs_jobqueue = pytest.mark.skipif(not find_spec("dask_jobqueue"), reason="needs dask-jobqueue")


@pytest.fixture
def site(tmp_path):
    yield (made := deployed.Site(tmp_path))
    made.close()


def make_credentials(folder):
    certificates.create(folder, ())
    return tokens.issue(folder, {"alice": False}, ())["alice"]


def check_job(site, credentials, token, *workers):
    """Jobs give the right value, and each of the `worker` commands runs some of their tasks."""
    unused = [set(names_of(each)) for each in workers]
    url, ca_file = site.substituted("user", "https://HOST:8787"), credentials / "ca.pem"
    with pytest.raises(hs.AccessError):
        hs.connect(url, ca_file=ca_file)
    with hs.connect(url, token=token, ca_file=ca_file) as service:
        for seed in range(10):  # under load, the server's own workers may take a whole job
            arguments, value = long_work(0.3 * (seed + 1), seed)
            job = service.submit(*arguments)
            assert job.result(deployed.PATIENCE_S) == pytest.approx(value)
            used = {task.device for task in job.report().tasks}
            if not (unused := [names for names in unused if not names & used]):
                return
    pytest.fail(f"{unused} ran no task")


def seconds(text):
    return int(text.removesuffix("s"))


def test_compose(site):
    main, further = map(deployed.compose_service, ("compose.yaml", "compose.worker.yaml"))
    serve = deployed.in_compose(main)
    [words] = re.findall(r"compose\.yaml run --rm hybridsched (.*)", GUIDE)
    made = site.run("main", deployed.in_image(words.split(), serve.variables))
    token = re.search(r"alice +(hs_\S+)", made.said())[1]
    [copied] = re.findall(r"compose\.yaml cp hybridsched:(\S+)", GUIDE)
    mount = further["volumes"][0]["target"]
    shutil.copytree(site.path("main", copied), site.path("further", mount))

    server = site.serve("main", serve)
    volume = site.path("main", main["volumes"][0].partition(":")[2])
    assert list(volume.rglob("jobs.sqlite"))
    assert site.run("main", deployed.health_check(serve)).returncode == 0
    worker = site.start("further", deployed.in_compose(further, SCHEDULER=SCHEDULER))
    check_job(site, site.path("further", mount), token, worker)
    terminate(worker, seconds(further["stop_grace_period"]))
    assert terminate(server, seconds(main["stop_grace_period"])) == 0
    assert site.run("main", deployed.health_check(serve)).returncode == 1


def test_no_server_starts_without_credentials(site):
    """Not even on 127.0.0.1, where a bare `serve` would."""
    commands = {
        "compose": deployed.in_compose(deployed.compose_service("compose.yaml")),
        "unit": deployed.in_unit("hybridsched.service"),
    }
    final = int(deployed.unit_settings("hybridsched.service")["RestartPreventExitStatus"])
    for server in [site.start(*each) for each in commands.items()]:
        assert server.wait(deployed.PATIENCE_S) == final
        assert "`hybridsched credentials` creates it" in server.said()


def mount_secrets(site, host, pod, credentials):
    """As the kubelet would, of the secrets that the guide's commands create."""
    secrets = {}
    for name, flags in re.findall(r"kubectl create secret generic (\S+) (.*)", GUIDE):
        paths = [credentials / x for x in re.findall(r"--from-file=credentials/(\S+)", flags)]
        secrets[name] = {x.name: x for y in paths for x in (y.iterdir() if y.is_dir() else [y])}
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    for mount in pod["containers"][0]["volumeMounts"]:
        volume, files = volumes[mount["name"]], {}
        if "secret" in volume:
            files = secrets[volume["secret"]["secretName"]]
        for secret in (x["secret"] for x in volume.get("projected", {}).get("sources", ())):
            files |= {x["path"]: secrets[secret["name"]][x["key"]] for x in secret["items"]}
        for name, source in files.items():
            (target := site.path(host, mount["mountPath"]) / name).parent.mkdir(0o700, True, True)
            target.symlink_to(source)


def test_kubernetes(site, tmp_path, gpu_problem):
    cluster = documents("kubernetes/cluster.yaml")[0]
    pods = {name: cluster["spec"][name]["spec"] for name in ("scheduler", "worker")}
    pods["gpu"] = documents("kubernetes/gpu-workers.yaml")[0]["spec"]["worker"]["spec"]
    token = make_credentials(credentials := tmp_path / "credentials")
    for name, pod in pods.items():
        mount_secrets(site, name, pod, credentials)
    for name in ("worker", "gpu"):
        assert {x.name for x in site.path(name, "/etc").rglob("*.*")} == {"ca.pem", "cluster.pem"}

    server = site.serve("scheduler", deployed.in_pod(pods["scheduler"]))
    [container], [claim] = pods["scheduler"]["containers"], documents("kubernetes/state.yaml")
    source = {"claimName": claim["metadata"]["name"]}
    [kept] = [x for x in pods["scheduler"]["volumes"] if x.get("persistentVolumeClaim") == source]
    [mount] = [x for x in container["volumeMounts"] if x["name"] == kept["name"]]
    assert list(site.path("scheduler", mount["mountPath"]).rglob("jobs.sqlite"))
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    context = ssl.create_default_context(cafile=credentials / "ca.pem")
    for probe in (container[f"{x}Probe"]["httpGet"] for x in ("startup", "readiness", "liveness")):
        url = f"{probe['scheme'].lower()}://HOST:{ports[probe['port']]}{probe['path']}"
        with urllib.request.urlopen(site.substituted("kubelet", url), context=context) as answer:
            assert answer.read() == b'{"status":"ok"}'

    worker, with_gpu = (site.start(x, deployed.in_pod(pods[x])) for x in ("worker", "gpu"))
    if gpu_problem:
        assert with_gpu.wait(deployed.PATIENCE_S) == 2
        assert "gpus=1 cannot be had" in with_gpu.said()
    else:
        assert names_of(with_gpu)[0].endswith("gpu0")
        terminate(with_gpu, pods["gpu"]["terminationGracePeriodSeconds"])
    check_job(site, credentials, token, worker)
    terminate(worker, pods["worker"]["terminationGracePeriodSeconds"])
    assert terminate(server, pods["scheduler"]["terminationGracePeriodSeconds"]) == 0


def test_manifests_agree_with_the_operator_and_the_image():
    """On what the substitutions hide."""
    cluster = documents("kubernetes/cluster.yaml")[0]
    [group] = documents("kubernetes/gpu-workers.yaml")
    name, scheduler = cluster["metadata"]["name"], cluster["spec"]["scheduler"]
    ports = {"tcp-comm": Settings().port, "http-dashboard": Settings().http_port}
    own = {x["name"]: x["containerPort"] for x in scheduler["spec"]["containers"][0]["ports"]}
    assert {x["name"]: x["port"] for x in scheduler["service"]["ports"]} == ports
    assert {x["name"]: own[x["targetPort"]] for x in scheduler["service"]["ports"]} == ports
    labels = {"dask.org/cluster-name": name, "dask.org/component": "scheduler"}
    assert scheduler["service"]["selector"] == labels and group["spec"]["cluster"] == name
    workers = [each["spec"]["worker"]["spec"] for each in (cluster, group)]
    for pod in workers:
        assert f"tls://{name}-scheduler:{Settings().port}" in deployed.in_pod(pod).words
    for context in (pod["securityContext"] for pod in (scheduler["spec"], *workers)):
        assert instructions("USER") == [f"{context['runAsUser']}:{context['fsGroup']}"]


def test_systemd_and_slurm(site, tmp_path):
    """One server serves both, to save its start."""
    units = "hybridsched.service", "hybridsched-worker.service"
    main, further = map(deployed.unit_settings, units)
    serve, join = deployed.in_unit(units[0]), deployed.in_unit(units[1], SCHEDULER=SCHEDULER)
    [state] = re.findall(r"bin/hybridsched credentials --state (\S+)", GUIDE)
    token = make_credentials(credentials := site.path("main", state) / "credentials")
    shutil.copytree(credentials / "worker", site.path("further", join.words[-1]))
    shutil.copytree(credentials / "worker", folder := tmp_path / "a user's copy")
    flags = ["--credentials", str(folder), "--cores", "2", "--memory", "4GiB", "--print"]

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0{(name := uuid.uuid4().hex)}")
        systemd.settimeout(0)
        for command in (serve, join):
            command.variables["NOTIFY_SOCKET"] = f"@{name}"
        server = site.serve("main", serve)
        assert (main["Type"], systemd.recv(100)) == ("notify", b"READY=1")
        workers = [site.start("further", join)]
        if find_spec("dask_jobqueue"):
            printed = site.run("login", Command([*SLURM, SCHEDULER, *flags]))
            (script := tmp_path / "job.sh").write_text(printed.said())
            script.chmod(0o700)
            workers.append(site.start("node", Command([str(script)])))
        check_job(site, credentials, token, *workers)
        assert (further["Type"], systemd.recv(100)) == ("notify", b"READY=1")
    assert list(site.path("main", f"/var/lib/{main['StateDirectory']}").rglob("jobs.sqlite"))
    statuses = {terminate(each, seconds(further["TimeoutStopSec"])) for each in workers}
    assert statuses == {int(further["SuccessExitStatus"])}
    assert terminate(server, seconds(main["TimeoutStopSec"])) == 0


@pytest.fixture
def slurm(tmp_path):
    """Runs the script where `sbatch` only keeps what it is given, as 1.sh, 2.sh and so on."""
    (sbatch := tmp_path / "sbatch").write_text(
        '#!/bin/sh\ngrep -q nowhere "$1" && echo "invalid partition" >&2 && exit 1\n'
        'echo >> count; n=$(wc -l < count); cp "$1" "$n.sh"; echo "Submitted batch job $n"\n'
    )
    sbatch.chmod(0o700)
    variables = {**os.environ, "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    variables["DASK_JOBQUEUE__SLURM__JOB_SCRIPT_PROLOGUE"] = "['module load cuda']"
    variables["DASK_JOBQUEUE__SLURM__JOB_EXTRA_DIRECTIVES"] = "['--qos=low']"
    options = {"cwd": tmp_path, "env": variables, "capture_output": True, "text": True}
    return lambda flags: subprocess.run([*SLURM, *flags.split()], **options)


@needs_jobqueue
def test_slurm_jobs_are_submitted(slurm, tmp_path):
    done = slurm("tcp://127.0.0.1:1 --jobs 2 --cores 4 --memory 8GiB --gpus 2 --partition gpu")
    assert done.stdout.split() == ["1", "2"], done.stderr
    *head, prologue, command = (tmp_path / "2.sh").read_text().splitlines()
    wanted = "--cpus-per-task=4", "--mem=8G", "--gres=gpu:2", "-p gpu", "--qos=low"
    assert {f"#SBATCH {each}" for each in wanted} <= set(head)
    assert prologue == "module load cuda"
    assert command.endswith(" -m hybridsched worker tcp://127.0.0.1:1 --gpus 2")


@needs_jobqueue
@pytest.mark.skipif(not shutil.which("shellcheck"), reason="shellcheck is not installed")
def test_the_slurm_script_is_valid(slurm, tmp_path):
    script = slurm("tcp://127.0.0.1:1 --cores 1 --memory 1GiB --print").stdout
    (tmp_path / "job.sh").write_text(script)
    validate("shellcheck", tmp_path / "job.sh")


@needs_jobqueue
@pytest.mark.parametrize(
    ("flags", "why"),
    [
        ("tls://127.0.0.1:1", "needs --credentials"),
        ("tcp://127.0.0.1:1 --partition nowhere", "invalid partition"),
    ],
)
def test_slurm_refusals(slurm, flags, why):
    done = slurm(f"{flags} --cores 1 --memory 1GiB")
    assert done.returncode and why in done.stderr and "Traceback" not in done.stderr


def test_a_misspelt_worker_setting_is_refused():
    with (
        dask.config.set({"hybridsched.worker.patient": "1h"}),
        pytest.raises(hs.InputError, match=r"hybridsched\.worker\.patient is not a setting"),
    ):
        joining.join(Workers(1, 0, None), "tcp://127.0.0.1:1", None, None, False, print)


def test_the_guide_has_every_setting():
    firsts = " ".join(re.findall(r"^\| (`.*?) \|", GUIDE, re.MULTILINE))
    assert {x.replace("_", "-") for x in Settings.model_fields} <= set(re.split("[`, ]", firsts))


def validate(tool, *arguments, **variables):
    """What it prints. Warnings count as errors."""
    if not shutil.which(tool):
        pytest.skip(f"{tool} is not installed")
    done = subprocess.run(
        [tool, *arguments], capture_output=True, text=True, env=os.environ | variables
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    return done.stdout


def test_dockerfile_is_valid():
    assert not validate("dockerfile-utils", "lint", DEPLOY / "Dockerfile").strip()


@pytest.mark.parametrize("name", ["compose.yaml", "compose.worker.yaml"])
def test_compose_files_are_valid(name):
    tool = ["docker", "compose"]
    if not shutil.which("docker") or subprocess.run(tool, capture_output=True).returncode:
        tool = ["docker-compose"]
    files = "-f", DEPLOY / name, "-f", DEPLOY / "compose.gpu.yaml"
    merged = yaml.safe_load(validate(*tool, *files, "config", SCHEDULER=SCHEDULER))
    [service] = merged["services"].values()
    assert Path(service["build"]["context"], service["build"]["dockerfile"]).is_file()
    assert service["build"]["args"] == {"EXTRAS": "[cuda13]"} and service["command"]


@pytest.mark.parametrize("name", ["hybridsched.service", "hybridsched-worker.service"])
def test_units_are_valid(name, tmp_path):
    text = (DEPLOY / "systemd" / name).read_text()
    (tmp_path / name).write_text(text.replace("/opt/hybridsched/bin", deployed.SCRIPTS))
    validate("systemd-analyze", "verify", "--recursive-errors=no", tmp_path / name)


def closed(schema):
    """Kubernetes refuses the fields that a schema does not name; JSON Schema would take them."""
    if not isinstance(schema, dict):
        return schema
    extra = {"additionalProperties": False} if "properties" in schema else {}
    return extra | {key: closed(value) for key, value in schema.items()}


@pytest.mark.parametrize("name", ["cluster.yaml", "gpu-workers.yaml"])
def test_manifests_fit_the_operators_schemas(name):
    jsonschema = pytest.importorskip("jsonschema")
    if not (package := find_spec("dask_kubernetes")):
        pytest.skip("dask-kubernetes is not installed")
    manifest = documents(f"kubernetes/{name}")[0]
    [file] = Path(package.origin).parent.rglob(f"crds/{manifest['kind'].lower()}.yaml")
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    definition = yaml.load(file.read_text(), loader)["spec"]
    versions = {f"{definition['group']}/{x['name']}": x for x in definition["versions"]}
    schema = versions[manifest["apiVersion"]]["schema"]["openAPIV3Schema"]["properties"]["spec"]
    jsonschema.Draft4Validator(closed(schema)).validate(manifest["spec"])
