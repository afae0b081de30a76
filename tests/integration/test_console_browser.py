"""The console in Chromium. Set FUMEHOOD_TEST_SCREENSHOTS to a folder to keep pictures of it."""

import os
import re
import shutil
import socket
from pathlib import Path

import pytest
from network_servers import Web
from network_servers import serving as serving_web
from playwright.sync_api import expect, sync_playwright
from server_process import ok, serving
from support import eventually

pytestmark = [pytest.mark.slow, pytest.mark.backends("native"), pytest.mark.timeout(300)]

QUIET = """--disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync"""
PATIENCE = 60_000
MARKUP = "<img src=x onerror=document.title='owned'>"
CHART = """
import matplotlib.pyplot as plt
import pandas as pd

sales = pd.DataFrame(
    {"north": [12, 18, 25], "south": [9, 14, 13]},
    index=["May", "June", "July"],
)
colors = ["#0d8577", "#f0a030"]
sales.plot.bar(rot=0, figsize=(5, 2.2), color=colors)
plt.show()
sales
"""


@pytest.fixture(scope="module")
def web():
    with serving_web(Web) as web:
        yield web


@pytest.fixture(scope="module")
def server(tmp_path_factory, web):
    with serving(tmp_path_factory.mktemp("server"), "--allow", f"127.0.0.1:{web.port}") as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        is_needed = os.environ.get("CI") == "true" or os.environ.get(
            "FUMEHOOD_TEST_REQUIRE_ENGINES"
        )
        (pytest.fail if is_needed else pytest.skip)("chromium is not installed")
    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=QUIET.split())
        yield browser
        browser.close()


@pytest.fixture
def page(browser, server):
    """Signed in. It fails if a script did, or if the key or a request went astray."""
    with browser.new_context(viewport={"width": 1280, "height": 800}) as context:
        context.set_default_timeout(PATIENCE)
        page, faults, urls = context.new_page(), [], []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("requestfinished", lambda request: urls.append(request.url))
        page.on("websocket", lambda socket: urls.append(socket.url.replace("ws", "http", 1)))
        page.goto(server.url)
        sign_in(page, server.key)
        expect(page.get_by_role("heading", name="Overview")).to_be_visible()
        yield page
        assert faults == [] and context.cookies() == [] and page.title() != "owned"
        assert all(url.startswith((server.url, "blob:")) for url in urls)
        assert not re.search(f"{server.key}|{server.key.encode().hex()}", " ".join(urls))


def sign_in(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def opened(page, server, name, tab, *commands, **options):
    """A new sandbox's page. Returns a function that runs a command there."""
    api = server.client()
    ok(api.post("/v1/sandboxes", json={"name": name, "options": options}))

    def run(command):
        return ok(api.post(f"/v1/sandboxes/{name}/exec", json={"command": command}))["stdout"]

    for command in commands:
        run(command)
    page.goto(f"{server.url}/console/#/sandboxes/{name}/{tab}")
    return run


def press(page, name):
    page.get_by_role("button", name=name, exact=True).last.click()


def run_cell(page, code):
    before = page.locator("article").count()
    page.get_by_role("textbox", name="Code").fill(code)
    page.keyboard.press("Control+Enter")
    expect(page.locator("article .badge:first-child")).to_have_count(before + 1)
    return page.locator("article").first


def photograph(page, name):
    if folder := os.environ.get("FUMEHOOD_TEST_SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"))


def test_a_sandboxs_whole_life_by_keyboard(page):
    keyboard, state = page.keyboard, page.locator(".page:visible .title .badge").first
    keyboard.press("n")
    keyboard.type("not a name\n")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("name")
    photograph(page, "create")
    keyboard.press("Control+a")
    keyboard.type("life")
    keyboard.press("Tab")
    keyboard.type("300m\n")
    expect(page.get_by_role("group", name="Memory")).to_contain_text(re.compile(r"MiB of 300 MiB"))

    keyboard.press("1")
    keyboard.press("Tab")
    keyboard.type("ls -l --color /; echo $((6 * 7))th; while :; do :; done\n")
    screen = page.locator(".xterm-rows")
    expect(screen).to_contain_text("42th")
    expect(page.get_by_role("group", name="CPU").locator("b")).to_have_text(re.compile("^[1-9]"))
    photograph(page, "terminal")
    keyboard.press("Control+c")
    keyboard.type("printf '\\e]0;owned\\a<%s>\\n' img\n")
    expect(screen).to_contain_text("<img>")
    expect(page).to_have_title("life · fumehood")
    keyboard.press("Shift+Tab")
    expect(page.get_by_role("tab", name="Terminal")).to_be_focused()
    keyboard.press("ArrowRight")
    expect(page.get_by_text("This folder is empty.")).to_be_visible()

    for step, result in (("Pause", "paused"), ("Resume", "running")):
        page.get_by_role("button", name=step).press("Enter")
        expect(state).to_have_text(result)
    keyboard.press("1")
    keyboard.press("Enter")
    keyboard.type("echo $((7 * 7))th\n")
    expect(screen).to_contain_text(re.compile("42th.*49th"))
    for step, result in (("Stop", "stopped"), ("Start", "running")):
        page.get_by_role("button", name=step).press("Enter")
        expect(state).to_have_text(result)
    expect(screen).not_to_contain_text("49th")

    page.get_by_role("button", name="Destroy").press("Enter")
    keyboard.press("Tab")
    keyboard.press("Enter")
    expect(page.get_by_role("link", name="life")).to_have_count(0)
    expect(page.locator("summary", has_text="sandbox.ended").first).to_contain_text("life")
    photograph(page, "overview")


def test_a_key_lasts_until_it_is_revoked(page, server):
    press(page, "Sign out")
    sign_in(page, "wrong")
    expect(page.get_by_text("The key is unknown")).to_be_visible()
    photograph(page, "sign-in")
    sign_in(page, server.new_key("guest"))
    expect(page.get_by_text("key: guest")).to_be_visible()
    page.reload()
    expect(page.get_by_text("key: guest")).to_be_visible()
    server.command("keys", "revoke", "guest")
    expect(page.get_by_label("API key")).to_be_visible()
    assert page.evaluate("sessionStorage.length") == 0


def test_files_and_their_changes_stay_text(page, server):
    svg = '<svg xmlns="http://www.w3.org/2000/svg" width="40" height="9" onload="fetch(1)"/>'
    files = {MARKUP: MARKUP, "a\u202etxt.exe": "", "src/main.py": "a = 1\nb = 2\n", "p.svg": svg}
    run = opened(page, server, "files", "files", labels={"note": MARKUP})
    for path, content in files.items():
        ok(server.client().put("/v1/sandboxes/files/files", params={"path": path}, content=content))
    run("touch $(printf 'bad\\377')")
    press(page, "Refresh")
    expect(page.get_by_text(f"note={MARKUP}")).to_be_visible()
    expect(page.get_by_role("button", name="a\\u202etxt.exe", exact=True)).to_be_visible()
    expect(page.get_by_role("row", name="bad\\udcff").get_by_role("button")).to_have_count(0)
    press(page, MARKUP)
    preview = page.get_by_role("region", name="Preview")
    expect(preview.locator("pre")).to_have_text(MARKUP)
    photograph(page, "files")
    with page.expect_download() as download:
        press(page, "Download")
    assert download.value.path().read_text() == MARKUP
    expect(page.locator("img")).to_have_count(0)
    press(page, "p.svg")
    expect(page.locator("img")).to_have_js_property("naturalWidth", 40)

    page.get_by_role("tab", name="Changes").click()
    expect(page.get_by_text("5 changes in /workspace, against an empty")).to_be_visible()
    expect(page.locator(".change .added", has_text=MARKUP)).to_be_visible()
    press(page, "Mark baseline")
    expect(page.get_by_text("0 changes in /workspace, against the snapshot")).to_be_visible()

    page.get_by_role("tab", name="Files").click()
    press(page, "Delete p.svg")
    press(page, "Delete")
    expect(page.get_by_role("dialog")).to_have_count(0)
    press(page, "src/")
    expect(page.get_by_role("row", name="main.py")).to_be_visible()
    upload = {"name": "main.py", "mimeType": "text/plain", "buffer": b"a = 1\nb = 3\n"}
    page.locator("input[type=file]").set_input_files(upload)
    press(page, "Replace")
    expect(page.get_by_role("dialog")).to_have_count(0)
    run("echo 'make deploy' >.envrc")
    page.get_by_role("tab", name="Changes").click()
    expect(page.locator(".change summary b")).to_have_text([".envrc", "p.svg", "src/main.py"])
    expect(page.locator(".change .added")).to_have_text(["+make deploy", "+b = 3"])
    expect(page.get_by_text("risky: a shell runs it")).to_be_visible()
    page.emulate_media(color_scheme="dark")
    photograph(page, "changes")
    expect(page.locator("img")).to_have_count(1)


def test_nothing_is_replaced_or_deleted_unseen(page, server):
    run = opened(page, server, "unseen", "files", "echo old >notes.txt")
    expect(page.get_by_role("row", name="notes.txt")).to_be_visible()
    run("echo newer >notes.txt; echo theirs >report.txt")
    press(page, "Delete notes.txt")
    press(page, "Delete")
    expect(page.get_by_role("dialog")).to_contain_text("It has changed")
    press(page, "Cancel")
    run("echo theirs >later.txt")
    upload = {"name": "later.txt", "mimeType": "text/plain", "buffer": b"mine\n"}
    page.locator("input[type=file]").set_input_files(upload)
    expect(page.get_by_role("dialog")).to_contain_text("later.txt")
    assert run("cat notes.txt later.txt") == "newer\ntheirs\n"
    press(page, "Replace")
    expect(page.get_by_role("dialog")).to_have_count(0)
    assert run("cat later.txt") == "mine\n"


def test_a_name_that_passes_on_takes_no_dialog_and_no_records_with_it(page, server):
    opened(page, server, "reused", "audit", "echo of the first")
    expect(page.locator("summary", has_text="run.started").last).to_be_attached()
    press(page, "Destroy")
    ok(server.client().delete("/v1/sandboxes/reused"))
    run = opened(page, server, "reused", "audit")
    page.get_by_role("dialog").get_by_role("button", name="Destroy").click()
    expect(page.get_by_role("dialog")).to_contain_text("was not found")
    press(page, "Cancel")
    run("true")
    records = page.locator("section:not([hidden]) .records")
    expect(records.locator("summary", has_text="sandbox.ended")).to_have_count(0)
    expect(records.locator("summary", has_text="sandbox.started")).to_have_count(1)


def test_code_shows_charts_and_its_output_stays_text(page, server):
    run = opened(page, server, "analysis", "code")
    cell = run_cell(page, CHART.strip())
    eventually(lambda: cell.locator("img").evaluate("it => it.naturalWidth") > 200)
    expect(cell.frame_locator("iframe").get_by_role("row", name="July 25 13")).to_be_visible()
    photograph(page, "code")
    cell = run_cell(page, f"print({MARKUP!r}); raise ValueError({MARKUP!r})")
    expect(cell.locator("> pre")).to_contain_text([MARKUP, f"ValueError: {MARKUP}"])
    expect(cell.locator("img")).to_have_count(0)

    page.get_by_role("textbox", name="Code").fill("open('up', 'w')\nwhile True: pass")
    press(page, "Run")
    eventually(lambda: run("ls") == "up\n")
    press(page, "Interrupt")
    expect(page.locator("article").first).to_contain_text("Stopped")
    page.get_by_role("textbox", name="Code").fill("6 * 7")
    press(page, "Run")
    expect(page.locator("article").first.locator("> pre")).to_have_text("42")
    # Were a later change to write markup from text, the browser would refuse.
    with pytest.raises(Exception, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>'")


def test_an_html_display_runs_nothing_and_reaches_nothing(page, server, browser):
    with socket.create_server(("127.0.0.1", 0)) as canary:
        canary.setblocking(False)
        url = f"http://127.0.0.1:{canary.getsockname()[1]}/"
        html = f"""<b id="it" style="color: rgb(1, 2, 3); background: url({url})">calm</b>
            <script>it.textContent = "ran"</script><link rel="preconnect" href="{url}">
            <style>@import "{url}";</style><img src="{url}"><iframe src="{url}"></iframe>
            <a href="{url}">away</a><form action="{url}"><input name="childNodes"></form>
            <svg><image href="{url}"/></svg><meta http-equiv="refresh" content="0; {url}">"""

        def was_reached():
            try:
                canary.accept()[0].close()
            except BlockingIOError:
                return False
            return True

        opened(page, server, "html", "code")
        cell = run_cell(page, f"class It:\n def _repr_html_(self): return {html!r}\nIt()")
        frame = cell.frame_locator("iframe")
        expect(frame.locator("b")).to_have_css("color", "rgb(1, 2, 3)")
        frame.get_by_text("away").click()
        expect(frame.locator("b")).to_have_text("calm")
        expect(frame.locator("script, link, iframe, a, form, meta")).to_have_count(0)
        assert frame.locator("b").evaluate("() => origin") == "null"
        run_cell(page, "import time; time.sleep(1)")
        assert not was_reached()

        # The control: as a page of its own, the same HTML does both.
        with browser.new_page() as bare:
            bare.set_content(html.rpartition("<meta")[0], wait_until="commit")
            expect(bare.locator("b")).to_have_text("ran")
            eventually(was_reached)


def test_connections_and_the_audit_in_a_narrow_window(page, server, web):
    where = f"127.0.0.1:{web.port}"
    fetch = "python3 -c 'import sys, urllib.request as it; it.urlopen(sys.argv[1])' "
    tries = (f"{fetch} 'http://{where}/{path}'" for path in ("yes", "<b>no"))
    opened(page, server, "net", "network", *tries, allow=[f"GET {where}/yes"])
    rows = page.locator("tbody tr:visible")
    expect(rows).to_contain_text(["denied", "allowed"])
    expect(rows.first).to_contain_text("<b>no")
    photograph(page, "network")
    page.get_by_label("Denied only").check()
    expect(rows).to_have_count(1)
    ok(server.client().put("/v1/sandboxes/net/files", params={"path": MARKUP}, content=""))

    press(page, "Theme: auto")
    expect(page.locator("body")).to_have_css("background-color", "rgb(244, 246, 247)")
    press(page, "Theme: light")
    expect(page.locator("body")).to_have_css("background-color", "rgb(17, 24, 29)")
    page.set_viewport_size({"width": 380, "height": 740})
    for tab, text in {
        "Terminal": "Shift+Tab leaves",
        "Files": MARKUP,
        "Code": "Variables last",
        "Changes": "1 change in",
        "Network": "GET /<b>no",
        "Audit": f"write · /workspace/{MARKUP}",
    }.items():
        page.get_by_role("tab", name=tab).click()
        expect(
            page.get_by_role("tabpanel").get_by_text(text).locator("visible=true")
        ).to_be_visible()
        assert page.locator("#console").evaluate("it => it.scrollWidth") <= 380
        photograph(page, f"narrow-{tab}")
    expect(page.locator("img")).to_have_count(0)
