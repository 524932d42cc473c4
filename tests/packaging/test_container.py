"""What can be checked of the image and the Job with no container engine."""

import json
import re
import tomllib
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from tokenrig.cli.run import command

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "Dockerfile").read_text()
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
MANIFEST = (ROOT / "examples/kubernetes/job.yaml").read_text()
CONFIG_MAP, JOB = yaml.safe_load_all(MANIFEST)


def test_the_manifest_fits_the_kubernetes_schema():
    for resource in (CONFIG_MAP, JOB):
        kubernetes_validate.validate(resource, "1.34", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(JOB | {"spec": JOB["spec"] | {"backofLimit": 0}}, "1.34", strict=True)


def test_the_jobs_arguments_and_plan_are_read(tmp_path, monkeypatch):
    pod = JOB["spec"]["template"]["spec"]
    (container,), (volume,) = pod["containers"], pod["volumes"]
    assert volume["configMap"]["name"] == CONFIG_MAP["metadata"]["name"]
    for name, text in CONFIG_MAP["data"].items():
        (tmp_path / name).write_text(text)
    mount = container["volumeMounts"][0]["mountPath"]
    name, *args = [arg.replace(mount, str(tmp_path)).replace("$(POD_NAME)", "pod") for arg in container["args"]]
    assert name == command.name

    monkeypatch.setattr(command, "callback", lambda plan, **_: plan)
    plan = command.main(args, standalone_mode=False)

    assert plan.out == "s3://my-bucket/runs/pod"
    assert plan.load.concurrency == [8, 32, 128]
    assert int(container["resources"]["requests"]["cpu"]) > plan.load.workers
    assert "cpu" not in container["resources"]["limits"]


def test_extras_that_the_docs_name_exist():
    named = re.findall(r"EXTRAS=([\w,]+)", MANIFEST + (ROOT / "docs/install.md").read_text())
    assert named
    assert set(",".join(named).split(",")) <= PROJECT["optional-dependencies"].keys()


def test_the_image_gets_what_the_build_needs():
    copied = {name for line in re.findall(r"(?m)^COPY (?!--from)(.*)", DOCKERFILE) for name in line.split()[:-1]}
    assert copied == {"pyproject.toml", "src", PROJECT["readme"], *PROJECT["license-files"]}
    assert copied == set(re.findall(r"(?m)^!(.*)", (ROOT / ".dockerignore").read_text()))
    assert all((ROOT / name).exists() for name in copied)


def test_the_image_starts_tokenrig_with_no_shell_and_no_root():
    assert json.loads(re.search(r"(?m)^ENTRYPOINT (.*)", DOCKERFILE)[1]) == list(PROJECT["scripts"])
    # Kubernetes can check runAsNonRoot only against a number.
    assert int(re.search(r"(?m)^USER (\d+)", DOCKERFILE)[1]) > 0
