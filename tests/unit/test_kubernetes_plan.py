"""The kubernetes back end's judgements, and its logins, with no cluster."""

import asyncio
import base64
import copy
import json
import sys
import tempfile
from contextlib import asynccontextmanager, nullcontext
from dataclasses import replace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

import fumehood
from fumehood.backends import seccomp
from fumehood.backends.kubernetes import network, plan, pods
from fumehood.backends.kubernetes.api import Cluster
from fumehood.backends.kubernetes.backend import KubernetesBackend
from fumehood.options import resolve
from fumehood.server.replicas.peers import new_identity

FACTS = plan.Facts(0, 7, "x86_64", ["/workspace"], {"PATH": "/usr/bin"})
TOKEN = "a-canary-token"


def planned(**given):
    return plan.Plan(resolve({"backend": "kubernetes", **given}), "name")


def pod_of(made):
    return {**made.manifest({}), "status": {"containerStatuses": [{"imageID": "id"}]}}


def gaps(made, pod=None, facts=FACTS):
    found = made.protections("process", pod or pod_of(made), facts)
    return [name for name, it in found.items() if not it.enforced]


def test_a_pod_is_asked_for_with_no_privilege():
    spec = pod_of(made := planned())["spec"]
    assert (spec["automountServiceAccountToken"], spec["enableServiceLinks"]) == (False, False)
    assert spec["containers"][0]["securityContext"] == {
        "runAsNonRoot": True,
        "runAsUser": made.uid,
        "runAsGroup": made.uid,
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"]},
    }
    assert made.uid != plan.Plan(made.options, "another").uid
    assert made.guest_setup(FACTS).get("seccomp") == seccomp.program("x86_64")


def test_a_pod_that_kept_its_interface_is_refused():
    (made := planned(pod_network="remove")).check_facts(FACTS)
    with pytest.raises(fumehood.BackendUnavailable, match="still has a network interface"):
        made.check_facts(replace(FACTS, interfaces=1))


def test_allowed_images_holds_and_the_name_is_spelled_out():
    with pytest.raises(fumehood.PolicyDenied, match="allowed_images"):
        plan.check(planned(image="other:1", allowed_images=["python"]).options)
    plan.check((made := planned(image="python", allowed_images=["python"])).options)
    assert pod_of(made)["spec"]["containers"][0]["image"] == "docker.io/library/python:latest"


def test_a_namespace_has_no_dots():
    assert planned(namespace=" Team-A ").options.namespace == "team-a"
    with pytest.raises(fumehood.ConfigError, match="hyphens"):
        planned(namespace="team.a")


def test_a_key_gets_only_the_images_that_its_grant_names():
    options = replace(planned(image="registry.example.com/private:1").options, owner="key")
    with pytest.raises(fumehood.PolicyDenied, match="--grant image=NAME"):
        plan.check(options)
    plan.check(replace(options, granted_images=("registry.example.com/private:1",)))


def test_a_limit_that_the_cluster_adds_is_welcome_and_one_that_it_raises_is_a_gap():
    made = planned(memory="992m")
    pod = copy.deepcopy(pod_of(made))
    limits = pod["spec"]["containers"][0]["resources"]["limits"]
    limits |= {"ephemeral-storage": "1Gi", "memory": "1Gi", "cpu": "1"}
    made.check_kept(pod_of(made), pod)
    assert gaps(made, pod) == []
    limits |= {"memory": "1074M", "cpu": "1250m"}
    assert gaps(made, pod) == ["memory", "cpus"]
    limits.clear()
    assert gaps(made, pod) == ["memory", "cpus"]


def test_a_volume_that_a_webhook_swaps_is_refused():
    pod = pod_of(made := planned())
    pod["spec"]["volumes"][0] = {"name": "memory", "hostPath": {"path": "/"}}
    with pytest.raises(fumehood.BackendUnavailable, match=r"changed.*volumes"):
        made.check_kept(pod_of(made), pod)


def test_an_image_that_looks_for_code_where_the_code_writes():
    venv = replace(FACTS, variables={"PATH": "/workspace/.venv/bin:/usr/bin"})
    (made := planned()).check_facts(venv)
    assert gaps(made, facts=venv) == []
    assert gaps(made, facts=replace(FACTS, variables={"PYTHONPATH": "."})) == ["syscalls", "pids"]
    for options in (replace(made.options, storage="ab"), planned(agent_user="agent").options):
        plan.Plan(options, "name").check_facts(FACTS)
        with pytest.raises(fumehood.ConfigError, match=r"/workspace/\.venv/bin in PATH"):
            plan.Plan(options, "name").check_facts(venv)


def test_a_crowded_node_may_try_its_pull_again():
    def waiting(message):
        state = {"waiting": {"reason": "ErrImagePull", "message": message}}
        pods._refuse_stuck_containers({"status": {"containerStatuses": [{"state": state}]}})

    waiting("pull QPS exceeded")
    with pytest.raises(fumehood.BackendUnavailable, match="cannot pull"):
        waiting("not found")


def labelled(role, **more):
    metadata = {"name": role, "labels": {plan.ROLE: role, **more}}
    return {"metadata": metadata, "status": {"podIPs": [{"ip": "192.0.2.1"}]}}


def policy(labels, *ways, **rules):
    spec = {"podSelector": {"matchLabels": labels}, "policyTypes": ways, **rules}
    return {"metadata": {"name": "theirs"}, "spec": spec}


SANDBOX, CANARY = {plan.ROLE: "sandbox"}, {plan.ROLE: "canary"}
OURS = policy(SANDBOX, "Ingress", "Egress")
FROM_CANARIES = [{"from": [{"podSelector": {"matchLabels": CANARY}}]}]


@pytest.mark.parametrize(
    ("policies", "refusal"),
    [
        ([OURS], None),
        ([policy(SANDBOX, "Ingress")], "both ingress and egress"),
        ([OURS, policy({"team": "a"}, "Egress", egress=[{}])], "would let"),
        ([OURS, policy({"team": "b"}, "Egress", egress=[{}])], None),
        ([OURS, policy(CANARY, "Ingress", ingress=FROM_CANARIES)], "shields our canaries"),
        ([OURS, policy(CANARY, "Ingress", ingress=[{"from": [{"podSelector": {}}]}])], None),
    ],
)
def test_policies_are_judged_by_the_pods_real_labels(policies, refusal):
    pair = labelled("sandbox", team="a"), labelled("canary")
    with pytest.raises(fumehood.BackendUnavailable, match=refusal) if refusal else nullcontext():
        network.check_policies(policies, *pair)


async def test_one_lost_knock_is_no_proof(monkeypatch):
    class Policies:
        async def select(self, kind):
            return [OURS]

    async def prove(*answers):
        async def output(cluster, name, argv):
            return next(said) if name == "sandbox" else b"yy"

        said = iter(answers)
        monkeypatch.setattr(pods, "output", output)
        await network.prove_shut(Policies(), labelled("sandbox"), [labelled("canary")] * 2)

    monkeypatch.setattr(network, "_ENFORCEMENT_SECONDS", -1)
    await prove(b"n", b"n")
    with pytest.raises(fumehood.BackendUnavailable, match="ignores NetworkPolicy"):
        await prove(b"n", b"y")


def kubeconfig(path, server="https://example.com", user=None, name="ours", encoding="utf-8"):
    entries = {"context": {"cluster": name, "user": name}, "cluster": {"server": server}}
    entries["user"] = user or {"token": TOKEN}
    content = {f"{kind}s": [{"name": name, kind: it}] for kind, it in entries.items()}
    path.write_text(json.dumps({**content, "current-context": name}), encoding)
    return str(path)


@asynccontextmanager
async def served(handle):
    app = web.Application()
    app.router.add_route("*", "/{path:.*}", handle)
    async with TestServer(app) as server:
        yield str(server.make_url(""))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_the_first_of_several_files_picks_the_context_as_for_kubectl(tmp_path, encoding):
    (tmp_path / "empty").touch()
    files = [kubeconfig(tmp_path / it, name=it, encoding=encoding) for it in ("test", "live")]
    paths = ":".join([str(tmp_path / "missing"), str(tmp_path / "empty"), *files])
    for asked, context in ((None, "test"), ("live", "live")):
        cluster = await Cluster.connect(paths, asked, None)
        await cluster.close()
        assert cluster.context == context


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "no such file"),
        ("", "no context is current"),
        (f"- {TOKEN}", "not a kubeconfig"),
        (f"token: [{TOKEN}", "ParserError"),
        ({"token": f"{TOKEN}\nmore"}, "one line"),
        ({"token": TOKEN, "as": "other"}, "`as`"),
        ({"exec": {"command": "x", "apiVersion": "v1", "args": [TOKEN], "env": [{}]}}, "key name"),
    ],
)
async def test_a_bad_kubeconfig_is_one_line_with_no_token(tmp_path, caplog, content, cause):
    if isinstance(content, dict):
        kubeconfig(tmp_path / "c", user=content)
    elif content is not None:
        (tmp_path / "c").write_text(content)
    with pytest.raises(fumehood.BackendUnavailable, match=cause) as caught:
        await Cluster.connect(str(tmp_path / "c"), None, None)
    assert TOKEN not in str(caught.value) and "\n" not in str(caught.value)
    assert not caplog.text


async def test_a_private_key_is_left_in_no_temporary_file(tmp_path, monkeypatch):
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    pem = base64.b64encode(new_identity()).decode()
    user = {"client-certificate-data": pem, "client-key-data": pem}
    cluster = await Cluster.connect(kubeconfig(tmp_path / "c", user=user), None, None)
    await cluster.close()
    assert cluster._login.settings.key_file.startswith(str(temporary))
    assert list(temporary.iterdir()) == []


@pytest.mark.parametrize("kind", ["exec", "tokenFile"])
async def test_a_login_that_has_expired_is_renewed(tmp_path, kind):
    async def handle(request):
        is_fresh = request.headers["Authorization"] == f"Bearer {current}"
        return web.json_response({"message": "no"}, status=200 if is_fresh else 401)

    def issue(token):
        answer = {"apiVersion": "v1", "kind": "ExecCredential", "status": {"token": token}}
        (tmp_path / "login").write_text(f"#!{sys.executable}\nprint({json.dumps(answer)!r})")
        (tmp_path / "login").chmod(0o700)
        (tmp_path / "token").write_text(f"{token}\n")
        return token

    user = {kind: {"command": "./login", "apiVersion": "v1"} if kind == "exec" else "token"}
    async with served(handle) as url:
        current = issue("first")
        cluster = await Cluster.connect(kubeconfig(tmp_path / "c", url, user), None, None)
        try:
            assert await cluster.call("GET", "pods")
            current = issue("second")
            assert await cluster.call("GET", "pods")
            current = "revoked"
            with pytest.raises(fumehood.BackendUnavailable, match="log in"):
                await cluster.call("GET", "pods")
        finally:
            await cluster.close()


async def test_a_busy_quota_is_not_taken_for_an_object_that_exists(tmp_path):
    async def handle(request):
        message = 'Operation cannot be fulfilled on resourcequotas "q"'
        return web.json_response({"message": message}, status=statuses.pop())

    statuses = [201, 409]
    async with served(handle) as url:
        cluster = await Cluster.connect(kubeconfig(tmp_path / "c", url), None, None)
        await cluster.ensure("persistentvolumeclaims", {})
        await cluster.close()
    assert statuses == []


async def create_on(handle, tmp_path, **given):
    async with served(handle) as url:
        given |= {"kubeconfig": kubeconfig(tmp_path / "c", url), "pod_network": "remove"}
        await asyncio.wait_for(KubernetesBackend().create(planned(**given).options), 60)


@pytest.mark.parametrize("is_ours", [True, False])
async def test_a_pod_whose_creation_got_no_answer_is_removed(tmp_path, is_ours):
    async def handle(request):
        if request.method == "POST":
            made.append(await request.json())
            made[0]["metadata"] |= {"uid": "1"} if is_ours else {"uid": "1", "annotations": {}}
            return web.Response(status=504)
        if request.method == "DELETE":
            made.clear()
        return web.json_response(made[0] if made else {"items": []})

    made = []
    with pytest.raises(fumehood.BackendUnavailable, match="504"):
        await create_on(handle, tmp_path)
    assert bool(made) != is_ours


@pytest.mark.parametrize(
    ("handler", "isolation", "fits"),
    [("runc", "gvisor", False), ("runsc", "vm", False), ("runsc", "gvisor", True)],
)
async def test_too_weak_a_runtime_is_refused_before_a_pod(tmp_path, handler, isolation, fits):
    async def handle(request):
        if request.method == "POST":
            return web.json_response({"message": "it came to a pod"}, status=400)
        status = 404 if "/pods/" in request.path else 200
        return web.json_response({"items": [], "handler": handler}, status=status)

    with pytest.raises(fumehood.FumehoodError, match="came to a pod" if fits else "RuntimeClass"):
        await create_on(handle, tmp_path, runtime="class", isolation=isolation)
