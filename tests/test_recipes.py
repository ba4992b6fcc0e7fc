"""The Kubernetes manifest, offline. tests/slurm_job.py runs the Slurm script."""

import kubernetes_validate
import pytest
import yaml

from controller.cluster import cluster_spec
from controller.errors import ConfigError
from tests.helpers import ROOT

KUBERNETES = "1.33"


@pytest.fixture
def manifest():
    """By kind, the objects of the recipe, and the Job that its JobSet would make."""
    text = (ROOT / "recipes/job.yaml").read_text()
    objects = {each["kind"]: each for each in yaml.safe_load_all(text)}
    (replicated,) = objects["JobSet"]["spec"]["replicatedJobs"]
    name = f"{objects['JobSet']['metadata']['name']}-{replicated['name']}-0"
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}}
    return objects | {"Job": job | replicated["template"]}


def test_it_fits_kubernetes_own_schema(manifest):
    for kind in manifest.keys() - {"JobSet"}:
        kubernetes_validate.validate(manifest[kind], KUBERNETES, strict=True)
    manifest["Job"]["spec"]["backofLimit"] = 1
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(manifest["Job"], KUBERNETES, strict=True)


def test_its_pods_find_each_other(manifest, monkeypatch):
    job, domain = manifest["Job"], manifest["JobSet"]["metadata"]["name"]
    (container,) = job["spec"]["template"]["spec"]["containers"]
    monkeypatch.setenv("TF_CONFIG", container["env"][1]["value"].replace("$(INDEX)", "1"))
    found = cluster_spec.from_tf_config()
    names = [f"{job['metadata']['name']}-{n}.{domain}" for n in range(job["spec"]["completions"])]
    assert [cluster_spec.host_and_port(each)[0] for each in found.addresses] == names
    assert found.index == 1


def test_only_its_own_pods_may_reach_its_pods(manifest):
    name = manifest["JobSet"]["metadata"]["name"]
    ours = {"podSelector": {"matchLabels": {"jobset.sigs.k8s.io/jobset-name": name}}}
    expected = ours | {"policyTypes": ["Ingress"], "ingress": [{"from": [ours]}]}
    assert manifest["NetworkPolicy"]["spec"] == expected


def test_no_job_lives_to_back_off_and_only_a_mistake_ends_the_restarts(manifest):
    job = manifest["Job"]["spec"]
    (of_pods,) = job["podFailurePolicy"]["rules"]
    (of_jobs,) = manifest["JobSet"]["spec"]["failurePolicy"]["rules"]
    assert job["backoffLimit"] == 0 and of_pods["action"] == "FailJob"
    assert of_pods["onExitCodes"]["values"] == [ConfigError.exit_code]
    assert of_jobs["action"] == "FailJobSet"
    assert of_jobs["onJobFailureReasons"] == ["PodFailurePolicy"]
