"""Shuts a pod's network with a NetworkPolicy, and proves that the cluster enforces it.

Many clusters accept a policy and ignore it. So before any code runs, each sandbox must fail to
reach a canary pod that another canary does reach.
"""

import asyncio
import os

from fumehood.backends.kubernetes import plan, pods, programs
from fumehood.backends.kubernetes.api import Cluster, Object
from fumehood.errors import BackendUnavailable
from fumehood.options import Options

Labels = dict[str, str]

_LABELS = {plan.ROLE: "sandbox"}
_POLICY: Object = {
    "metadata": {"name": "fumehood-deny-all"},
    "spec": {"podSelector": {"matchLabels": _LABELS}, "policyTypes": ["Ingress", "Egress"]},
}
# A policy can take hold a moment after the pod has started.
_ENFORCEMENT_SECONDS = 10.0
# One knock can be lost on an open network too, while a new pod's routes settle.
_MISSES = 2
_REMEDY = "or set pod_network='remove', in a namespace that allows an init container with NET_ADMIN"


async def apply_policy(cluster: Cluster) -> Object | None:
    """Our policy, as the cluster has it. If it is gone again at once, the proof will fail."""

    async def ours() -> Object | None:
        policies = await cluster.select("networkpolicies")
        _refuse_openings(policies, _LABELS)
        name = _POLICY["metadata"]["name"]
        return next((it for it in policies if it["metadata"]["name"] == name), None)

    if found := await ours():
        return found
    await cluster.ensure("networkpolicies", _POLICY)
    return await ours()


async def canaries(cluster: Cluster, options: Options) -> list[Object]:
    """Two running pods, which all sandboxes of the namespace share."""
    found = await cluster.select("pods", f"{plan.ROLE}=canary")
    live = [it for it in found if it["status"].get("phase") == "Running" and not pods.is_over(it)]
    names = [it["metadata"]["name"] for it in live[:2]]
    made = [f"fumehood-canary-{os.urandom(6).hex()}" for _ in range(2 - len(names))]
    try:
        for name in made:
            await cluster.call("POST", "pods", plan.canary(options, name))
        return [await pods.running(cluster, name) for name in names + made]
    except BaseException:
        for name in made:
            await asyncio.shield(cluster.remove(f"pods/{name}"))
        raise


async def prove_shut(cluster: Cluster, pod: Object, pair: list[Object]) -> None:
    target, control = pair
    name = pod["metadata"]["name"]
    check_policies(await cluster.select("networkpolicies"), pod, target)
    addresses = [entry["ip"] for entry in target["status"]["podIPs"]]
    # The control also comes by, so that it does not end for want of visitors.
    probe = programs.python(programs.PROBE, *addresses)
    visit = [*probe, "localhost"]
    loop = asyncio.get_running_loop()
    deadline, misses = loop.time() + _ENFORCEMENT_SECONDS, 0
    # Before and after, or a canary that is not yet up, or has just gone, would pass for proof.
    before = await pods.output(cluster, control["metadata"]["name"], visit)
    while True:
        reached = await pods.output(cluster, name, probe)
        after = await pods.output(cluster, control["metadata"]["name"], visit)
        is_fair = all(seen.startswith(b"y" * len(addresses)) for seen in (before, after))
        misses = misses + 1 if is_fair and reached == b"n" * len(addresses) else 0
        if misses == _MISSES:
            return
        if not misses and loop.time() > deadline:
            break
        before = after
        await asyncio.sleep(0.2)
    if b"y" in reached:
        raise BackendUnavailable(
            "this cluster ignores NetworkPolicy: a sandbox reached our canary, so no code was run;"
            f" install a network plug-in that enforces it, {_REMEDY}"
        )
    raise BackendUnavailable(
        "cannot tell whether this cluster enforces NetworkPolicy, as one canary cannot reach the"
        f" other; let pods labelled {plan.ROLE}=canary reach each other, {_REMEDY}"
    )


def check_policies(policies: list[Object], pod: Object, canary: Object) -> None:
    """By the labels that the pods really have, to which a webhook may have added."""
    labels = pod["metadata"].get("labels", {})
    _refuse_openings(policies, labels)
    if not all(_covering(policies, labels, way) for way in ("Ingress", "Egress")):
        raise BackendUnavailable(
            "no NetworkPolicy denies the pod both ingress and egress, so no code was run; restore"
            f" {_POLICY['metadata']['name']}, {_REMEDY}"
        )
    # A canary that turns sandboxes away itself would say nothing of their way out.
    guards = _covering(policies, canary["metadata"]["labels"], "Ingress")
    rules = [rule for policy in guards for rule in policy["spec"].get("ingress", ())]
    if guards and not any(_admits(rule, labels) for rule in rules):
        raise BackendUnavailable(
            f"the NetworkPolicy {guards[0]['metadata']['name']!r} shields our canaries, so they"
            f" prove nothing; let all of this namespace's pods reach those labelled"
            f" {plan.ROLE}=canary, {_REMEDY}"
        )


def _refuse_openings(policies: list[Object], labels: Labels) -> None:
    """Policies add up, so one that allows something would do so past ours, and past the canary."""
    for policy in policies:
        spec = policy["spec"]
        if (spec.get("ingress") or spec.get("egress")) and _selects(spec, labels):
            raise BackendUnavailable(
                f"the NetworkPolicy {policy['metadata']['name']!r} would let a sandbox's traffic"
                f" pass; give sandboxes a namespace of their own, {_REMEDY}"
            )


def _covering(policies: list[Object], labels: Labels, way: str) -> list[Object]:
    found = (it for it in policies if way in it["spec"].get("policyTypes", ()))
    return [it for it in found if _selects(it["spec"], labels)]


def _admits(rule: Object, labels: Labels) -> bool:
    """Whether an ingress rule certainly lets a pod of this namespace reach a canary."""
    ports = [(it.get("protocol", "TCP"), it.get("port")) for it in rule.get("ports") or [{}]]
    peers = rule.get("from") or [{}]
    return any(it in (("TCP", None), ("TCP", programs.PORT)) for it in ports) and any(
        _selects(it, labels) and not (it.get("ipBlock") or it.get("namespaceSelector"))
        for it in peers
    )


def _selects(holder: Object, labels: Labels) -> bool:
    def holds(rule: Object) -> bool:
        value = labels.get(rule["key"])
        found = value in rule["values"] if rule.get("values") else value is not None
        return found == (rule["operator"] in ("In", "Exists"))

    selector = holder.get("podSelector", {})
    exact = selector.get("matchLabels", {}).items() <= labels.items()
    return exact and all(map(holds, selector.get("matchExpressions", ())))
