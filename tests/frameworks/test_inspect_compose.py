import http.server
import textwrap
import threading

import pytest
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash, text_editor
from inspect_ai.util import (
    ComposeConfig,
    ComposeService,
    OutputLimitExceededError,
    SandboxUserUnsupportedError,
)

from fumehood import ConfigError, ProtectionWarning
from fumehood.client.handle import Handle
from fumehood.integrations.compose import reading
from fumehood.integrations.inspect_ai import FumehoodEnvironment

SERVE = "sh -c 'mkdir /www; echo $$WORD > /www/index.html; httpd -f -p 80 -h /www'"
ANSWERS = "{test: 'wget -qO- http://127.0.0.1'}"


@pytest.fixture
async def up(tmp_path, images, monkeypatch):
    """Starts a compose file, in which $BUSYBOX is an image."""
    started = []
    monkeypatch.setenv("BUSYBOX", images["busybox"])

    async def up(config, **metadata):
        if isinstance(config, str):
            (path := tmp_path / "compose.yaml").write_text(textwrap.dedent(config))
            config = str(path)
        started.append(await FumehoodEnvironment.sample_init("task", config, metadata))
        return started[-1]

    yield up
    for environments in started:
        await FumehoodEnvironment.sample_cleanup("task", None, environments, False)
        assert not any(it.box.alive for it in environments.values())


async def said(environment, command, **more):
    result = await environment.exec(["sh", "-c", command], **more)
    return result.stdout.strip() if result.success else None


async def fetched(environment, host):
    return await said(environment, f"wget -qO- http://{host}")


async def test_services_reach_those_on_their_networks_by_name(up):
    compose = f"""
        x-web: &web
          image: $BUSYBOX
          command: {SERVE}
          healthcheck: {ANSWERS}
        services:
          front:
            <<: *web
            command: >
              sh -c 'mkdir /www; httpd -h /www; wget -qO /seen http://vault;
              echo $$WORD > /www/index.html'
            depends_on: {{vault: {{condition: service_healthy}}}}
            environment: [WORD=front-$SAMPLE_METADATA_TAG]
            networks: {{outer: {{aliases: [Shop.Example.com]}}, inner: }}
          vault:
            <<: *web
            environment: {{WORD: vault}}
            networks: [inner]
          agent:
            image: $BUSYBOX
            x-default: true
            command: sh -c 'wget -qO /begun http://front; mv /begun /first'
            healthcheck: {{test: [CMD, test, -e, /first]}}
            depends_on: {{front: {{condition: service_healthy}}}}
            networks: [outer]
          alone: {{image: $BUSYBOX, network_mode: none}}
        networks: {{outer: , inner: {{internal: true}}}}
    """
    one, two = await up(compose, tag="one"), await up(compose, tag="two")
    assert next(iter(one)) == "agent" and len(one) == 4
    assert await one["agent"].read_file("/first") == "front-one\n"
    assert await fetched(one["agent"], "shop.example.com") == "front-one"
    assert await fetched(two["agent"], "front") == "front-two"
    assert await fetched(one["agent"], "vault") is None
    assert await fetched(one["alone"], "front") is None
    assert await fetched(one["front"], "localhost") == "front-one"
    # It has port 80 itself. Its command gets to the other by the proxy, and no call gets its own.
    assert await one["front"].read_file("/seen") == "vault\n"
    assert await fetched(one["front"], "vault") is None


async def test_only_allow_opens_the_outside_and_not_for_a_shut_service(up):
    server = http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    place = f"outside.test:{server.server_port}"
    try:
        started = await up(f"""
            x-open: &open
              image: $BUSYBOX
              extra_hosts: ["outside.test:127.0.0.1"]
              x-fumehood: {{allow: ["{place}"]}}
            services:
              default: {{<<: *open, x-fumehood: }}
              allowed: *open
              internal: {{<<: *open, networks: [inner]}}
              none: {{<<: *open, network_mode: none}}
            networks: {{inner: {{internal: true}}}}
        """)
        ask = f"wget -O- http://{place} 2>&1 | grep 501"  # What that server says to a GET.
        assert [name for name, it in started.items() if await said(it, ask)] == ["allowed"]
    finally:
        server.shutdown()
        server.server_close()


async def test_a_service_is_built_and_set_up_as_the_file_says(up, tmp_path, images):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/Other").write_text(f"""
        FROM {images["busybox"]} AS wanted
        ARG WORD
        RUN echo $WORD > /built && echo 'agent:x:1234:1234::/home/agent:/bin/sh' >> /etc/passwd
        RUN mkdir -p /workspace/own && chown -R agent /workspace
        ENV FROM_IMAGE=image SHADOWED=image
        ENTRYPOINT ["sh", "-c", "echo $0 $(id -u) $PWD > /data/started"]
        CMD ["given"]
        HEALTHCHECK CMD test -s /data/started
        USER agent
        FROM scratch
    """)
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared/file").write_text("mounted")
    (tmp_path / ".env").write_bytes(b"\xef\xbb\xbfBESIDE=beside\r\n")
    (tmp_path / "more.env").write_text("SHADOWED=file\nFROM_FILE='a b'")
    [service] = (
        await up("""
            version: "3"
            services:
              only:
                build: {context: app, dockerfile: Other, target: wanted, args: [WORD=$BESIDE]}
                working_dir: /new/folder
                env_file: more.env
                environment: {NUMBER: 010, SWITCH: no, SHADOWED: own, BESIDE: }
                volumes: ["./shared:/shared:ro", "data:/data"]
                deploy: {resources: {limits: {memory: 300M}}}
                cpus: 0.5
                ports: [22:22]
            volumes: {data: }
        """)
    ).values()
    assert await said(service, "cat /built /data/started /shared/file") == (
        "beside\ngiven 1234 /new/folder\nmounted"
    )
    shown = "echo $FROM_IMAGE $FROM_FILE $SHADOWED $NUMBER $SWITCH $BESIDE $HOME"
    assert await said(service, shown) == "image a b own 010 no beside /home/agent"
    assert await said(service, "touch /workspace/new /workspace/own/new") == ""
    assert await said(service, "touch /shared/new", user="root") is None
    assert (service.box.options.memory, service.box.options.cpus) == (300 << 20, 0.5)


@pytest.mark.filterwarnings("ignore::fumehood.ProtectionWarning")
@pytest.mark.parametrize(("asked", "backend"), [("auto", "native"), ("docker", "docker")])
async def test_the_default_user_cannot_become_root(up, monkeypatch, asked, backend):
    monkeypatch.setenv("FUMEHOOD_BACKEND", asked)
    config = ComposeConfig(services={"default": ComposeService(image="$BUSYBOX", user="7:7")})
    [service] = (await up(config)).values()
    assert service.box.protections.backend == backend
    await service.write_file("/flag", "secret", user="root")
    await service.exec(["chmod", "600", "/flag"], user="0:0")
    assert await service.read_file("flag", user="root") == "secret"
    assert await said(service, "id -u; grep CapEff /proc/self/status") == "7\nCapEff:\t" + "0" * 16
    assert await said(service, "cat /flag || sudo -n cat /flag || su -c 'cat /flag'") is None
    for refused in (service.read_file("/flag"), service.write_file("/etc/new", "")):
        with pytest.raises(PermissionError):
            await refused


async def test_files_of_a_user_keep_to_the_limits(up):
    [service] = (
        await up("""
            services:
              default:
                image: $BUSYBOX
                read_only: true
                user: "7:8"
                x-fumehood: {max_file: 4m, max_output: 1k}
        """)
    ).values()
    await service.write_file("/tmp/a/b", content := bytes(range(256)) * 16_000)
    assert await service.read_file("/tmp/a/b", text=False) == content
    assert await said(service, "stat -c %u:%g /tmp/a/b") == "7:8"
    with pytest.raises(OutputLimitExceededError):
        await service.read_file("/dev/zero")
    with pytest.raises(PermissionError):
        await service.write_file("/new", "", user="root")


async def test_users_that_are_not_real_are_refused_or_warned_of(up, tmp_path):
    (tmp_path / "open").mkdir()
    compose = (
        "services: {default: {image: $BUSYBOX, user: '%s', x-fumehood: {mounts: ['%s:/open:rw']}}}"
    )
    [service] = (await up(compose % ("root", tmp_path / "open"))).values()
    with pytest.raises(SandboxUserUnsupportedError, match="all users are one"):
        await service.read_file("/etc/passwd", user="7")
    with pytest.warns(ProtectionWarning, match="all users are one"):
        await up(compose % ("7", tmp_path / "open"))


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ("command: sh -c 'echo broken; exit 3'", "db ended with exit code 3, saying 'broken'"),
        (
            "healthcheck: {test: 'echo ill; false', interval: 10ms, retries: 2}",
            "db was not healthy within 0.02 s, saying 'ill'",
        ),
        ("user: no-one, command: id", "there is no user"),
    ],
)
async def test_a_service_that_fails_is_named_and_leaves_no_sandbox(up, monkeypatch, other, words):
    boxes, start = [], Handle.start
    monkeypatch.setattr(Handle, "start", lambda box: boxes.append(box) or start(box))
    with pytest.raises(ConfigError, match=words):
        await up(f"""
            services:
              default:
                image: $BUSYBOX
                depends_on: {{db: {{condition: service_completed_successfully}}}}
              db: {{image: $BUSYBOX, {other}}}
        """)
    assert len(boxes) == 2 and not any(box.alive for box in boxes)


def bomb(form):
    rows = (f"x-{n + 1}: &a{n + 1} " + form % ", ".join([f"*a{n}"] * 9) for n in range(12))
    return "\n".join(["x-0: &a0 {k: v}", *rows])


@pytest.mark.parametrize(
    ("compose", "words"),
    [
        ("", "1 to 32 entries"),
        ("services:\n  a: [\n", "line 3 is not YAML"),
        ("services: {a: {image: i, privileged: true}}", "service 'a', it has 'privileged'"),
        ("services: {a: {imgae: i}}", "did you mean 'image'"),
        ("services: {a: {image: i, cap_drop: [ALL]}}", "'cap_drop', which is not supported"),
        ("services: {a: {image: i, network_mode: host}}", "network_mode 'host'"),
        ("services: {a: {image: i, volumes: ['.:/src']}}", "make it read-only"),
        ("services: {a: &a {image: i, volumes: ['v:/v']}, b: *a}", "cannot share the volume 'v'"),
        ("services: {a: {image: i, depends_on: [a]}}", "wait in a circle"),
        ("services: {a: {image: i, depends_on: [b]}}", "depends on 'b'"),
        ("services: {a: {image: i, networks: [n]}}", "network 'n' is unknown"),
        ("services: {localhost: {image: i}}", "cannot be its name"),
        ("services: {a: {image: i}, b: {image: i}}", "no service is the default"),
        ("services: {a: {image: [i]}}", "`image` must be one value"),
        ("services: {a: {image: i, mem_limit: lots}}", "service 'a', memory"),
        ("services: {a: {image: '${NO_SUCH:?give it}'}}", "needs the variable NO_SUCH"),
        ("services: {a: {image: '${A'}}", "malformed variable"),
        ("services: {a: {image: i, env_file: gone}}", "cannot read gone"),
        ("x-a: !!python/name:os.system", "is not YAML"),
        pytest.param("x-a: " + "[" * 5000, "nested over 32", id="deep"),
        pytest.param("#" * (2 << 20), "over 1m", id="large"),
        pytest.param(bomb("[%s]"), "over 100,000 values", id="aliases"),
        # A later PyYAML merges each key once.
        pytest.param(bomb("{<<: [%s]}"), "over 100,000 values|1 to 32", id="merges"),
    ],
)
async def test_a_file_that_cannot_be_honoured_is_refused_in_one_line(tmp_path, compose, words):
    (path := tmp_path / "compose.yaml").write_text(compose)
    with pytest.raises(ConfigError, match=words) as refusal:
        await FumehoodEnvironment.sample_init("task", str(path), {})
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "filled"),
    [
        ("$A ${A}b $$A $ $1 {a} $NONE.", "a ab $A $ $1 {a} ."),
        ("${A:-x} ${EMPTY:-x} ${EMPTY-x} ${NONE-x}", "a x  x"),
        ("${A:+x} ${EMPTY:+x} ${EMPTY+x} ${NONE+x}.", "x  x ."),
        ("${NONE:-${EMPTY:-$A}} ${A:-${NONE:?unused}} ${EMPTY?}.", "a a ."),
    ],
)
def test_variables_are_filled_in_as_compose_does(text, filled):
    assert reading.filled(text, {"A": "a", "EMPTY": ""}) == filled


@pytest.mark.exhaustive
def test_an_eval_finds_its_dockerfile_and_has_inspects_tools(tmp_path, monkeypatch, images):
    def scripted(messages, tools, tool_choice, config):
        view = {"command": "view", "path": "/home/agent/log"}
        output = {
            1: ModelOutput.for_tool_call(
                "m", "bash", {"command": "(cat in /built; whoami) >> log"}
            ),
            3: ModelOutput.for_tool_call("m", "text_editor", view),
            5: ModelOutput.from_content("m", messages[-1].text),
        }[len(messages)]
        output.usage = ModelUsage()
        return output

    steps = "RUN useradd -m agent && echo made > /built\nUSER agent\nWORKDIR /home/agent"
    (tmp_path / "Dockerfile").write_text(f"FROM {images['base']}\n{steps}")
    monkeypatch.chdir(tmp_path)
    samples = [Sample("Go.", files={"in": f"{word}!\n"}) for word in ("apple", "pear")]
    task = Task(samples, solver=[use_tools(bash(), text_editor()), generate()], sandbox="fumehood")
    model = get_model("mockllm/model", custom_outputs=scripted)
    [log] = eval(task, model=model, log_dir=str(tmp_path / "logs"), display="none")
    assert log.error is None
    for sample, word in zip(log.samples, ("apple!", "pear!"), strict=True):
        assert f"1 {word} 2 made 3 agent" in " ".join(sample.output.completion.split())
