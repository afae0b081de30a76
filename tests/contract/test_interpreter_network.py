"""Interpreters that are already running when the network's rules change."""

import pytest
from network_servers import PINS, Web, host_network_variables, serving

from fumehood import Credential, Sandbox

API = next(iter(PINS))
NAMES = "https_proxy SSL_CERT_FILE API_KEY"
SHOW = {
    "python": f"import os; print(*filter(None, map(os.getenv, '{NAMES}'.split())), sep='\\n')",
    "javascript": f"for (n of '{NAMES}'.split(' ')) (v = process.env[n]) && console.log(v)",
    "bash": f"printenv {NAMES}",
}


@pytest.mark.backends("native", "docker", "gvisor")
def test_a_running_interpreter_follows_the_networks_variables(options, tmp_path, monkeypatch):
    for name in host_network_variables():
        monkeypatch.delenv(name)

    def seen():
        return {box.run(code, language=language).stdout.strip() for language, code in SHOW.items()}

    with serving(Web) as web, Sandbox(**options, hosts=PINS) as box:
        (tmp_path / "ca.pem").write_bytes(web.authority.certificate)
        fetch = f"from urllib.request import urlopen; urlopen('https://{API}:{web.port}').read()"
        assert seen() == {""} and box.run(fetch).error
        box.network.update(
            allow=[f"{API}:{web.port}"],
            credentials=[Credential(API, "x-api-key", "sk-test-0123456789", env="API_KEY")],
            trust=[tmp_path / "ca.pem"],
        )
        expected = box.exec(SHOW["bash"]).stdout.split()
        assert len(expected) == 3 and seen() == {"\n".join(expected)}
        assert "hello" in box.run(fetch).value
        box.network.update(credentials=[])
        assert seen() == {"\n".join(expected[:2])}
