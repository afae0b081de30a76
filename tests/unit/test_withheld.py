import os

import pytest

from fumehood.errors import ConfigError
from fumehood.workspace import folder
from fumehood.workspace.withheld import Sieve

KEY = "-----BEGIN OPENSSH PRIVATE KEY-----\nbm90IGEga2V5\n-----END OPENSSH PRIVATE KEY-----\n"


def withheld(root, files, patterns=()):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    sieve = Sieve(str(root), patterns)
    for place, entries in folder.walk(str(root)):
        sieve.sift(place, entries)
    return {item.path: item for item in sieve.found()}


def test_secrets_are_found_by_name_and_by_content(tmp_path):
    names = ".env a/.env.local a/.ENV prod.env .npmrc .pypirc .netrc .git-credentials id_rsa"
    secret = dict.fromkeys([*names.split(), "tls/server.key", ".aws/credentials"], "x")
    secret |= dict.fromkeys([".env~", "#.env#", "prod.env.bak", "a.key.old", ".npmrc.orig"], "x")
    secret |= {"deploy": KEY, "both.pem": f"a certificate\n{KEY}", "api_key.txt": KEY}
    secret["account.json"] = '{"private_key": "-----BEGIN PRIVATE KEY-----\\nx"}'
    plain = dict.fromkeys(["a/.env.example", "a/.env.local.sample", "id_rsa.pub", "env.py"], "x")
    plain |= {"ca.pem": "-----BEGIN CERTIFICATE-----\n", "keys.py": KEY, "b/.env/bin/python": "x"}
    assert set(withheld(tmp_path, secret | plain)) == set(secret)


def test_names_that_real_projects_use(tmp_path):
    secret = """schema-registry.key schema-registry.env template-service.env dist.env sample.p12
        .env.email-template .env.dist.local .env.production.local .env.example.real
        .dev.vars.staging config/master.key config/credentials/production.key prod.tfstate
        terraform.tfvars android/key.properties release.keystore .secrets .vault_pass.txt .Renviron
        terraform.tfstate.backup dev.kubeconfig
        local.settings.json .sentryclirc .vscode/sftp.json db.secret"""
    plain = """.env.example .ENV.Sample .env.dist .env-example .env_template .env.production.example
        prod.env.example server.key.example terraform.tfvars.example .secrets.baseline secrets.py
        templates/secrets.yaml src/vite-env.d.ts environment.yml keys.json variables.tf"""
    token = "0123456789abcdefghij"
    by_content = {
        "client_secret_1.json": f'{{"installed": {{"client_secret": "{token}"}}}}',
        "token.json": f'{{"refresh_token": "1//{token}"}}',
        "auth.json": '{"http-basic": {"example.com": {"password": "x"}}}',
        ".yarnrc.yml": f"npmAuthToken: {token}\n",
        "pip.conf": "index-url = https://me:hunter2@example.com/simple\n",
        "office.ovpn": f"<key>\n{KEY}</key>\n",
    }
    harmless = {
        "locales/auth.json": '{"access_token": "Access token", "password": "Password"}',
        "web/.yarnrc.yml": "npmAuthToken: ${NPM_TOKEN}\n",
    }
    files = dict.fromkeys(f"{secret} {plain}".split(), "x") | by_content | harmless
    assert set(withheld(tmp_path, files)) == {*secret.split(), *by_content}


def test_patterns_add_and_take_back(tmp_path):
    files = dict.fromkeys([".env", "a/.env", "data/big", ".ssh/config", "x.db", ".git/x.db"], "x")
    found = withheld(tmp_path, files, ["data/", "*.db", "!a/.env"])
    assert set(found) == {".env", "data", ".ssh", "x.db"}
    assert withheld(tmp_path, {}, ["!*"]) == {}


@pytest.mark.parametrize("top", [".", "ROOT", "/workspace"])
def test_a_path_works_as_a_pattern(tmp_path, top):
    top = top.replace("ROOT", str(tmp_path))
    files = dict.fromkeys(["a", "d/a", "data/x", ".env"], "x")
    found = withheld(tmp_path, files, [f"{top}/a", f"{top}/data/", f"!{top}/.env"])
    assert set(found) == {"a", "data"}


@pytest.mark.parametrize(("pattern", "expected"), [("link/", "real"), ("./link/*.db", "real/a.db")])
def test_a_pattern_reaches_through_a_link(tmp_path, pattern, expected):
    (tmp_path / "link").symlink_to("real")
    assert set(withheld(tmp_path, {"real/a.db": "x", "real/b": "x"}, [pattern])) == {expected}


def test_the_users_keys_and_our_own_state_are_withheld_where_they_lie(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("FUMEHOOD_HOME", str(tmp_path / ".config/ours"))
    files = dict.fromkeys(["gcloud/credentials.db", "nvim/init.lua"], "x")
    assert set(withheld(tmp_path / ".config", files)) == {"gcloud", "ours/state", "ours/cache"}


def test_a_link_named_like_a_secret_withholds_its_target(tmp_path):
    (tmp_path / ".env").symlink_to("settings/live")
    os.mkfifo(tmp_path / "pipe")
    assert set(withheld(tmp_path, {"settings/live": "x", "settings/other": "x"})) == {
        "settings/live"
    }


def test_git_settings_lose_only_their_credentials(tmp_path):
    config = (
        '[remote "a"]\n\turl = https://me:hunter2@example.com/a.git\n'
        '[remote "b"]\n\turl = https://hunter2@example.com/b.git\n'
        '[remote "c"]\n\turl = ssh://git@example.com/c.git\n'
        '[http "https://example.com/"]\n\textraHeader = AUTHORIZATION: basic \\\nhunter2\n'
        "[github] token = hunter2\n[core]\n\tbare = false\n"
    )
    files = {".git/config": config, ".git/modules/m/config": config, "b/.git/config": "[core]\n"}
    files[".git/logs/HEAD"] = "0 1 me\tpull https://me:hunter2@example.com/a.git\n"
    files |= {".git/config.bak": config, ".bare/config": config, ".bare/HEAD": ""}
    found = withheld(tmp_path, files)
    assert set(found) == set(files) - {"b/.git/config", ".bare/HEAD"}
    assert not any(b"hunter2" in item._stand_in for item in found.values())
    for kept in (b"https://example.com/a.git", b"ssh://git@example.com", b"[github]", b"bare"):
        assert kept in found[".git/config"]._stand_in


def test_folders_that_cannot_be_a_workspace(tmp_path, monkeypatch):
    home = tmp_path / "users/me"
    (home / ".ssh").mkdir(parents=True)
    (home / "project").mkdir()
    (tmp_path / "link").symlink_to(home)
    monkeypatch.setenv("HOME", str(home))
    for path in ("/", "/proc/self", home, home.parent, home / ".ssh", tmp_path / "link", "/no/x"):
        with pytest.raises(ConfigError, match="name your project's folder"):
            folder.checked_root(str(path))
    assert folder.checked_root(str(tmp_path / "link/project")) == str(home / "project")


def test_too_many_files_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "MAX_ENTRIES", 2)
    with pytest.raises(ConfigError, match="over 2 files"):
        withheld(tmp_path, dict.fromkeys(["a", "big/b", "big/c"], ""))
    assert set(withheld(tmp_path, {}, ["big"])) == {"big"}
