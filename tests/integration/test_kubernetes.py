"""What only the kubernetes back end has, on the private cluster."""

import json
import os
import signal
import socket
import subprocess
import threading
from pathlib import Path

import on_kubernetes
import pytest
from on_kubernetes import kubectl
from support import eventually, python_process

import fumehood
from fumehood.backends.kubernetes import network, plan, pods, programs

pytestmark = [pytest.mark.slow, pytest.mark.backends("kubernetes"), pytest.mark.timeout(400)]

RESTRICTED = "pod-security.kubernetes.io/enforce=restricted"


@pytest.fixture
def here():
    """Options for a namespace of the test's own."""
    name = f"test-{os.urandom(4).hex()}"
    kubectl("create", "namespace", name)
    eventually(lambda: listed(name, "serviceaccounts"), 90)
    yield {**on_kubernetes.keywords(), "namespace": name}
    kubectl("delete", "namespace", name, "--wait=false")


def listed(namespace, kind="pods", role=None):
    selector = ["-l", f"{plan.ROLE}={role}"] if role else []
    return json.loads(kubectl("get", kind, "-n", namespace, "-o", "json", *selector))["items"]


def sandboxes(options):
    found = listed(options["namespace"], role="sandbox")
    return [pod for pod in found if "deletionTimestamp" not in pod["metadata"]]


def create(namespace, kind, name, spec, group="v1"):
    body = {"apiVersion": group, "kind": kind, "metadata": {"name": name}, "spec": spec}
    kubectl("create", "-n", namespace, "-f", "-", give=body)


@pytest.fixture
def enforcer(here):
    """Stands in for a network plug-in that enforces our policy, inside the node's namespace."""
    netns = f"--net={on_kubernetes.variables()['CLUSTER_NETNS']}"
    done, cut = threading.Event(), set()

    def on_node(*command):
        return subprocess.run(["nsenter", netns, *command], capture_output=True, text=True).stdout

    def enforce():
        while not done.wait(0.3):
            for pod in sandboxes(here):
                address = pod["status"].get("podIP")
                if address and address not in cut and listed(here["namespace"], "networkpolicies"):
                    knock = f"import socket; socket.socket().connect_ex(('{address}', 1))"
                    on_node("timeout", "5", "python3", "-c", knock)
                    ports = json.loads(on_node("bridge", "-j", "fdb"))
                    for known in json.loads(on_node("ip", "-j", "neigh", "show", address)):
                        for port in (it for it in ports if it["mac"] == known.get("lladdr")):
                            on_node("ip", "link", "set", port["ifname"], "nomaster")
                            cut.add(address)

    thread = threading.Thread(target=enforce)
    thread.start()
    yield
    done.set()
    thread.join()


def test_a_cluster_that_ignores_the_policy_is_refused(here):
    with pytest.raises(fumehood.BackendUnavailable, match=r"ignores NetworkPolicy.*pod_network"):
        fumehood.Sandbox(**{**here, "pod_network": "policy"})
    assert sandboxes(here) == []


def test_a_restricted_pod_runs_where_the_policy_holds(here, enforcer, monkeypatch):
    monkeypatch.setattr(network, "_ENFORCEMENT_SECONDS", 90)
    kubectl("label", "namespace", here["namespace"], RESTRICTED)
    with pytest.raises(fumehood.BackendUnavailable, match=r"PodSecurity.*use a namespace"):
        fumehood.Sandbox(**here)
    with fumehood.Sandbox(**{**here, "pod_network": "policy"}) as box:
        assert box.run("6 * 7").value == "42"
        assert "canary" in box.protections["network"].by
        # The policy owns the pod, so the pod does not run on without it.
        process = box.spawn("sleep 200", timeout=None)
        kubectl("delete", "networkpolicy", "-n", here["namespace"], "fumehood-deny-all")
        with pytest.raises(fumehood.SandboxGone, match="deleted"):
            process.wait()


def test_a_policy_that_would_open_the_sandbox_is_refused(here):
    spec = {"podSelector": {}, "egress": [{"ports": [{"port": 53}]}]}
    create(here["namespace"], "NetworkPolicy", "allow-dns", spec, "networking.k8s.io/v1")
    with pytest.raises(fumehood.BackendUnavailable, match="'allow-dns' would let"):
        fumehood.Sandbox(**{**here, "pod_network": "policy"})


def test_a_pod_has_no_interface_token_or_service_and_logs_nothing(here, monkeypatch):
    chosen = {"tolerations": "pool=sandboxes:noschedule", "pull_secrets": "registry-login"}
    with fumehood.Sandbox(**here, **chosen, node_selector="kubernetes.io/hostname=node") as box:
        assert box.run("import socket; socket.if_nameindex()").value == "[(1, 'lo')]"
        assert not box.exec("ls /var/run/secrets/kubernetes.io").ok
        assert not box.exec("echo x >/root/termination-log").ok
        box.exec("echo a-canary-word; echo a-canary-word >&2; echo a-canary-word >/proc/1/fd/2")
        (pod,) = sandboxes(here)
        assert kubectl("logs", "-n", here["namespace"], pod["metadata"]["name"]) == ""
    spec, notes = pod["spec"], pod["metadata"]["annotations"]
    assert notes["cluster-autoscaler.kubernetes.io/safe-to-evict"] == "false"
    assert notes["karpenter.sh/do-not-disrupt"] == "true"
    taint = {"key": "pool", "operator": "Equal", "value": "sandboxes", "effect": "NoSchedule"}
    assert taint in spec["tolerations"]
    assert spec["imagePullSecrets"] == [{"name": "registry-login"}]
    assert spec["activeDeadlineSeconds"] and not spec["enableServiceLinks"]
    assert sandboxes(here) == []

    monkeypatch.setattr(programs, "UNPLUG", "pass")
    with pytest.raises(fumehood.BackendUnavailable, match="still has a network interface"):
        fumehood.Sandbox(**here)


def test_the_code_cannot_look_into_the_carrier(here):
    with fumehood.Sandbox(**here) as box:
        own = box.spawn("sleep 600").pid
        carrier = box.exec("grep -l '^PPid:.0$' /proc/[0-9]*/status | grep -v /1/ | cut -d/ -f3")
        assert box.run(f"open('/proc/{own}/mem', 'rb').close()").ok
        refused = box.run(f"open('/proc/{int(carrier.stdout)}/mem', 'rb')")
        assert refused.error.name == "PermissionError"


def test_each_failure_to_start_gives_its_reason(here, monkeypatch):
    monkeypatch.setattr(pods, "SCHEDULE_SECONDS", 10)
    for given, reason in (
        ({"memory": "60t"}, "cannot be scheduled.*Insufficient memory"),
        ({"image": "localhost:1/missing"}, "cannot pull the image.*pull_secrets"),
        ({"image": "fumehood-testbed-pause:latest"}, "has Python 3.8"),
        ({"runtime": "missing"}, "RuntimeClass"),
        ({"namespace": "missing"}, "create that namespace"),
    ):
        with pytest.raises(fumehood.BackendUnavailable, match=reason):
            fumehood.Sandbox(**{**here, **given})
    assert sandboxes(here) == []

    create(here["namespace"], "ResourceQuota", "none", {"hard": {"pods": "0"}})
    eventually(lambda: listed(here["namespace"], "resourcequotas")[0]["status"], 90)
    with pytest.raises(fumehood.BackendUnavailable, match=r"exceeded quota.*close some"):
        fumehood.Sandbox(**here)


def test_an_eviction_gives_its_reason(here):
    with fumehood.Sandbox(**here) as box:
        process = box.spawn("sleep 600")
        name = sandboxes(here)[0]["metadata"]["name"]
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        path = f"/api/v1/namespaces/{here['namespace']}/pods/{name}/eviction"
        kubectl("create", "--raw", path, "-f", "-", give=eviction)
        with pytest.raises(fumehood.SandboxGone, match="evicted"):
            process.wait()


def test_a_bad_login_or_address_is_one_line_with_no_token(here, tmp_path):
    def refusal(user=None, server=None):
        config = json.loads(Path(here["kubeconfig"]).read_text())
        config["users"][0]["user"] = {"token": user or "a-canary-token"}
        config["clusters"][0]["cluster"] |= {"server": server} if server else {}
        (tmp_path / "config").write_text(json.dumps(config))
        with pytest.raises(fumehood.BackendUnavailable) as caught:
            fumehood.Sandbox(**{**here, "kubeconfig": tmp_path / "config"})
        assert "\n" not in str(caught.value) and (user or "a-canary") not in str(caught.value)
        return str(caught.value)

    assert "log in" in refusal()
    powerless = kubectl("create", "token", "default", "-n", here["namespace"]).strip()
    assert "grant create on pods" in refusal(powerless)
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        assert "cannot reach" in refusal(server=f"https://127.0.0.1:{unheard.getsockname()[1]}")


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "silent"])
def test_the_pod_of_a_dead_owner_ends_and_is_collected(here, how):
    owner = python_process(f"""
        import fumehood, fumehood.backends.kubernetes.plan as plan
        import fumehood.supervisor.guest_connection as link
        plan.LEASE_SECONDS, link.HEARTBEAT_SECONDS = 10, 3
        box = fumehood.Sandbox(**{here!r})
        print(box.spawn("sleep 600").pid, flush=True)
        input()
    """)
    try:
        assert int(owner.stdout.readline())
        owner.send_signal(how)
        eventually(lambda: sandboxes(here)[0]["status"]["phase"] == "Succeeded", 120)
    finally:
        owner.kill()
        owner.communicate()
    assert fumehood.run("print(1)", **here).ok
    assert sandboxes(here) == []


def test_a_lost_claim_is_an_error_and_not_an_empty_sandbox(here):
    with fumehood.Sandbox.open("lost-claim", **here) as box:
        try:
            box.files.write("work", "kept")
            box.stop()
            box.start()
            assert box.files.read_text("work") == "kept"
            box.stop()
            kubectl("delete", "pvc", "--all", "-n", here["namespace"])
            with pytest.raises(fumehood.BackendUnavailable, match=r"claim.*is not in"):
                box.start()
        finally:
            box.destroy()


def test_the_agent_has_a_uid_of_its_own_and_no_capability(here):
    with fumehood.Sandbox(**here, agent_user="agent") as box:
        box.files.write("sent", "")
        assert box.exec("id -un; stat -c %U sent").stdout == "agent\nagent\n"
        permitted = box.exec("grep -h CapPrm /proc/self/status /proc/1/status").stdout.split()
        assert [int(it, 16) for it in permitted[1::2]] == [0, 0b11100000]


def test_the_guest_of_a_later_start_imports_nothing_from_the_workspace(here):
    with fumehood.Sandbox.open("own-modules", **here) as box:
        try:
            for name in ("resource", "_socket"):
                box.files.write(f"{name}.py", "open('/workspace/imported', 'w')")
            box.stop()
            box.start()
            assert box.exec("ls").stdout.split() == ["_socket.py", "resource.py"]
        finally:
            box.destroy()


def test_a_writable_folder_on_the_nodes_disk_is_a_gap(here, monkeypatch):
    """As containerd makes for an image's VOLUME."""
    manifest = plan.Plan.manifest

    def with_a_volume(self, *arguments):
        found = manifest(self, *arguments)
        found["spec"]["volumes"].append({"name": "data", "emptyDir": {}})
        found["spec"]["containers"][0]["volumeMounts"].append({"name": "data", "mountPath": "/mnt"})
        return found

    with fumehood.Sandbox(**here, disk="200m") as box:
        assert all(it.enforced for it in box.protections.values())
    monkeypatch.setattr(plan.Plan, "manifest", with_a_volume)
    with pytest.raises(fumehood.FumehoodError, match=r"nothing caps /mnt"):
        fumehood.Sandbox(**here, disk="2g")
