"""The Kubernetes manifest, offline. tests/slurm_job.py runs the Slurm script."""

import signal

import kubernetes_validate
import pytest
import yaml

from controller.cluster import cluster_spec
from controller.errors import ConfigError
from controller.support.stopping import EXIT_OUT_OF_TIME
from tests.helpers import ROOT

KUBERNETES = "1.33"


@pytest.fixture
def manifest():
    return {
        each["kind"]: each for each in yaml.safe_load_all((ROOT / "recipes/job.yaml").read_text())
    }


def test_it_fits_kubernetes_own_schema(manifest):
    for each in manifest.values():
        kubernetes_validate.validate(each, KUBERNETES, strict=True)
    manifest["Job"]["spec"]["backofLimit"] = 1
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(manifest["Job"], KUBERNETES, strict=True)


def test_its_pods_find_each_other(manifest, monkeypatch):
    job, service = manifest["Job"], manifest["Service"]["metadata"]["name"]
    (container,) = job["spec"]["template"]["spec"]["containers"]
    monkeypatch.setenv("TF_CONFIG", container["env"][1]["value"].replace("$(INDEX)", "1"))
    found = cluster_spec.from_tf_config()
    names = [f"{job['metadata']['name']}-{n}.{service}" for n in range(job["spec"]["completions"])]
    assert [cluster_spec.host_and_port(each)[0] for each in found.addresses] == names
    assert found.index == 1 and job["spec"]["template"]["spec"]["subdomain"] == service


def test_its_exit_codes_are_ours(manifest):
    rules = manifest["Job"]["spec"]["podFailurePolicy"]["rules"]
    codes = {each["action"]: each["onExitCodes"]["values"] for each in rules[1:]}
    stopped = [EXIT_OUT_OF_TIME, 128 + signal.SIGTERM]
    assert codes == {"Ignore": stopped, "FailJob": [ConfigError.exit_code]}
