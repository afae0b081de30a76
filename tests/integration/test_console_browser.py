"""The console in Chromium. Set FUMEHOOD_TEST_SCREENSHOTS to a folder to keep pictures of it."""

import os
import re
import shutil
import signal
import socket
import zipfile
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
PATIENCE = 15_000
MARKUP = "<img src=x onerror=document.title='owned'>"
PHONE = {"viewport": {"width": 380, "height": 740}, "has_touch": True, "is_mobile": True}
FETCH = "python3 -c 'import sys, urllib.request as it; it.urlopen(sys.argv[1])' "
FOUR_TIMES = """python3 -c 'import contextlib, sys, urllib.request as it
for _ in range(4):
    with contextlib.suppress(OSError): it.urlopen(sys.argv[1])'"""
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
    flags = ("--allow", f"127.0.0.1:{web.port}", "--allow", "wanted.test")
    flags += ("--audit-include", "code", "--max-running", 32)
    with serving(tmp_path_factory.mktemp("server"), *flags) as server:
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
def page(browser, server, request):
    """Signed in. It fails if a script did, or if the key or a request went astray."""
    device = getattr(request, "param", {"viewport": {"width": 1280, "height": 800}})
    with browser.new_context(**device) as context:
        context.set_default_timeout(PATIENCE)
        page, faults, urls = context.new_page(), [], []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("requestfinished", lambda request: urls.append(request.url))
        page.on("websocket", lambda socket: urls.append(socket.url.replace("ws", "http", 1)))
        page.goto(server.url)
        sign_in(page, server.key)
        expect(page.get_by_role("heading", name="Overview")).to_be_visible()
        yield page
        assert faults == [] and context.cookies(server.url) == [] and page.title() != "owned"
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


def show(page, tab):
    page.get_by_role("tab", name=tab).click()


def shell_of(page):
    """The terminal's screen, once it has a prompt and the focus."""
    screen = page.locator(".xterm-rows:visible")
    expect(screen).to_contain_text(re.compile(r"[$#]"))
    page.locator(".xterm-helper-textarea").last.focus()
    return screen


def state_of(page):
    return page.locator(".page:visible .title .badge").first


def photograph(page, name):
    if folder := os.environ.get("FUMEHOOD_TEST_SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"))


def test_a_sandboxs_whole_life_by_keyboard(page):
    keyboard, state = page.keyboard, state_of(page)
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
    sign_in(page, key := server.new_key("guest"))
    expect(page.get_by_text("key: guest")).to_be_visible()
    page.reload()
    expect(page.get_by_text("key: guest")).to_be_visible()
    ok(server.client(key).post("/v1/sandboxes", json={"name": "guests"}))
    page.goto(f"{server.url}/console/#/sandboxes/guests/code")
    run_cell(page, "'con' + 'fidential'")
    page.get_by_role("textbox", name="Code").fill(f"half_written = {MARKUP!r}")
    server.command("keys", "revoke", "guest")
    expect(page.get_by_text("The key was revoked")).to_be_visible()
    assert not re.search(f"{key}|confidential", page.evaluate("JSON.stringify(sessionStorage)"))
    sign_in(page, server.key)
    expect(page.locator(".drafts pre")).to_have_text(f"half_written = {MARKUP!r}")
    photograph(page, "draft")
    press(page, "Sign out")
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
    opened(page, server, "analysis", "code")
    cell = run_cell(page, CHART.strip())
    eventually(lambda: cell.locator("img").evaluate("it => it.naturalWidth") > 200)
    expect(cell.frame_locator("iframe").get_by_role("row", name="July 25 13")).to_be_visible()
    photograph(page, "code")
    cell = run_cell(page, f"print({MARKUP!r}); raise ValueError({MARKUP!r})")
    expect(cell.locator("> pre")).to_contain_text([MARKUP, f"ValueError: {MARKUP}"])
    expect(cell.locator("img")).to_have_count(0)

    editor, outputs = page.get_by_role("textbox", name="Code"), cell.locator("> pre")
    page.get_by_label("Time limit").fill("5m")
    editor.fill(f"import time\nx = 42\nprint({MARKUP!r})\ntime.sleep(999)")
    press(page, "Run")
    expect(cell).to_contain_text("Running…")
    expect(outputs).to_have_text([MARKUP])
    photograph(page, "running")
    press(page, "Interrupt")
    expect(cell.locator(".badge")).to_have_text("interrupted")
    expect(outputs).to_have_text([MARKUP])
    expect(run_cell(page, "x").locator("> pre")).to_have_text("42")
    page.get_by_label("Time limit").fill("0.2")
    expect(run_cell(page, "time.sleep(999)")).to_contain_text("timeout of 0.2 s")

    # A reload keeps each cell, the one that it interrupts too, and the editor's code.
    page.get_by_label("Time limit").fill("5m")
    editor.fill(last := "import time; print(43); time.sleep(999)")
    press(page, "Run")
    expect(outputs).to_have_text(["43"])
    page.reload()
    verdicts = ["interrupted", "timeout", "ok", "interrupted", "failed", "ok"]
    expect(page.locator("article .badge:first-child")).to_have_text(verdicts)
    expect(outputs).to_have_text(["43"])
    expect(editor).to_have_value(last)
    eventually(lambda: page.locator("img").evaluate("it => it.naturalWidth") > 200)

    show(page, "Audit")
    expect(page.get_by_role("note")).to_contain_text(
        re.compile("not record the output of.*--audit-include code,output")
    )
    finished = page.locator("summary:visible", has_text="run.finished")
    expect(finished.filter(has_text="timeout")).to_contain_text("time.sleep(999)")
    expect(finished.filter(has_text="ValueError")).to_contain_text("failed with code 1")
    expect(finished.filter(has_text="ValueError")).to_contain_text(MARKUP)
    expect(finished.filter(has_text="x = 42")).to_contain_text("interrupted")
    finished.last.click()
    photograph(page, "audit")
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
    tries = (f"{FETCH} 'http://{where}/{path}'" for path in ("yes", "<b>no"))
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
        "Terminal": "The shell outlasts",
        "Files": MARKUP,
        "Code": "Variables last",
        "Ports": "Nothing is listening",
        "Changes": "1 change in",
        "Network": re.compile(f"^GET {where}/<b>no"),
        "Audit": f"write · /workspace/{MARKUP}",
    }.items():
        page.get_by_role("tab", name=tab).click()
        expect(
            page.get_by_role("tabpanel").get_by_text(text).locator("visible=true")
        ).to_be_visible()
        assert page.locator("#console").evaluate("it => it.scrollWidth") <= 380
        photograph(page, f"narrow-{tab}")
    expect(page.locator("img")).to_have_count(0)


def test_an_app_outlasts_a_reload_and_has_an_origin_of_its_own(page, server):
    opened(page, server, "app", "terminal", "echo '<h1>served</h1>' >index.html")
    screen = shell_of(page)
    # It first asks the terminal what it is. A second answer would be taken as typed.
    page.keyboard.type("printf '\\e[c'; read -sd c; python3 -m http.server 8000 -b 127.0.0.1\n")
    expect(screen).to_contain_text("Serving HTTP")
    page.reload()
    expect(screen).to_contain_text("Serving HTTP")

    show(page, "Ports")
    expect(page.locator("tbody tr:visible b")).to_have_text(["8000"])
    with page.context.expect_page() as opening:
        press(page, "Open 8000")
    app = opening.value
    expect(app.get_by_role("heading")).to_have_text("served")
    assert app.evaluate("origin") != page.evaluate("origin")
    assert app.evaluate("[opener, sessionStorage.length, document.referrer]") == [None, 0, ""]
    reads = "url => fetch(url).then(it => it.ok, () => false)"
    assert app.evaluate(reads, "/") and not app.evaluate(reads, f"{server.url}/console/")
    assert app.goto(app.evaluate("origin") + "/console/").status == 404
    expect(page.get_by_text("published")).to_be_visible()
    photograph(page, "ports")
    press(page, "Close 8000")
    expect(page.get_by_text("published")).to_have_count(0)
    assert app.reload().status == 401
    app.close()

    show(page, "Terminal")
    expect(screen).to_contain_text("GET /console/")
    expect(screen).not_to_contain_text("^[")
    press(page, "End shell")
    press(page, "End")
    expect(page.get_by_role("button", name="Open shell")).to_be_visible()
    show(page, "Ports")
    expect(page.get_by_text("Nothing is listening")).to_be_visible()


def test_denials_are_counted_allowed_and_kept_after_a_stop(page, server, web):
    where = f"127.0.0.1:{web.port}"
    run = opened(page, server, "denied", "network", allow=[])
    run(f"{FETCH} http://wanted.test; {FOUR_TIMES} http://blocked.test")
    rows = page.locator("tbody tr:visible")
    expect(rows.first).to_contain_text(
        re.compile(r"blocked.test \(name lookup\)4\u00d7\d+:.*ceiling")
    )
    press(page, "Allow wanted.test")
    press(page, "Allow")
    expect(rows.last).to_contain_text("Now allowed")

    # With a rule, programs have a proxy, and tell it the port.
    run(f"{FOUR_TIMES} https://blocked.test:8443")
    expect(rows.first).to_contain_text(re.compile(r"denied.*blocked.test:8443.*4\u00d7\d+:"))
    fetch = f"no_proxy= NO_PROXY= {FETCH} http://{where}/yes && echo reached"
    assert run(fetch) == ""
    expect(rows.first).to_contain_text(re.compile(f"denied.*{where}.*1\u00d7"))
    expect(rows.get_by_role("button")).to_have_count(1)
    photograph(page, "denials")
    press(page, f"Allow {where}")
    press(page, "Allow")
    expect(rows.first).to_contain_text("Now allowed")
    assert run(fetch) == "reached\n"

    # Whether a double click's second half comes before the step has ended, or after.
    api, box = server.client(), "/v1/sandboxes/denied"
    for step, state in (("Pause", "paused"), ("Stop", "stopped")):
        place = page.get_by_role("button", name=step).bounding_box()
        page.mouse.dblclick(place["x"] + 9, place["y"] + 9)
        expect(state_of(page)).to_have_text(state)
        expect(page.locator("button[aria-busy]")).to_have_count(0)
        page.mouse.down(click_count=2)
        page.mouse.up(click_count=2)
        assert page.locator("button[aria-busy]").count() == 0
        assert ok(api.get(box))["state"] == state
    assert page.get_by_role("button", name="Stop").bounding_box() == place
    page.reload()
    expect(rows).to_contain_text(["allowed", where, "blocked.test:8443", "4\u00d7", "wanted.test"])


def test_files_and_changes_follow_the_sandbox(page, server):
    run = opened(page, server, "follow", "changes")
    expect(page.get_by_text("0 changes in")).to_be_visible()
    page.get_by_role("link", name="Overview").click()
    run("mkdir -p a/b/second; echo old >a/b/note")
    page.go_back()
    expect(page.locator(".change summary b")).to_have_text(["a/b/note"])

    show(page, "Files")
    for name in ("a/", "b/", "note"):
        expect(page.get_by_role("row", name=name)).to_be_visible()
        press(page, name)
    preview, picker = page.get_by_role("region", name="Preview"), page.locator("input[type=file]")
    expect(preview.locator("pre")).to_have_text("old")

    def upload(*names):
        picker.set_input_files([{"name": it, "mimeType": "", "buffer": b"new"} for it in names])

    upload("note")
    press(page, "Replace")
    expect(preview.locator("pre")).to_have_text("new")
    expect(page.get_by_role("dialog")).to_have_count(0)

    held, lines = [], page.get_by_role("region", name="Uploads").get_by_role("listitem")
    page.route("**/files?*first*", lambda route: held.append(route))
    upload("first", "second", "third")
    expect(lines.first.get_by_role("progressbar")).to_be_visible()
    expect(lines.last).to_contain_text("waiting")
    eventually(lambda: lines.count() and held)
    held[0].continue_()
    expect(lines).to_contain_text(["arrived", "a folder has this name", "arrived"])
    expect(page.locator("td.name:visible")).to_have_text(["second/", "first", "note", "third"])
    photograph(page, "uploads")

    with page.expect_download() as download:
        press(page, "Download folder")
    assert download.value.suggested_filename == "b.zip"
    assert zipfile.ZipFile(download.value.path()).read("b/third") == b"new"

    show(page, "Terminal")
    screen = shell_of(page)
    page.keyboard.type("rm -r a/b; touch a/left; echo $((6 * 7))th\n")
    expect(screen).to_contain_text("42th")
    show(page, "Files")
    expect(page.locator("td.name:visible")).to_have_text(["left"])
    expect(preview).to_be_hidden()

    for verb, name in (("Snapshot", "kept"), ("Fork", "twin")):
        press(page, verb)
        page.get_by_role("dialog").get_by_label("Name").fill(name)
        page.keyboard.press("Enter")
        expect(page.get_by_role("dialog")).to_have_count(0)
    expect(page.get_by_role("heading", name="twin")).to_be_visible()
    api = server.client()
    assert "kept" in [it["name"] for it in ok(api.get("/v1/snapshots"))["snapshots"]]
    assert api.get("/v1/sandboxes/twin/files", params={"path": "a/left"}).is_success


@pytest.mark.parametrize("page", [PHONE], indirect=True)
def test_a_phone_has_keys_scrolls_and_hears_of_a_silent_server(page, server):
    opened(page, server, "phone", "terminal")
    screen, keys = shell_of(page), page.get_by_role("group", name="Keys")

    def tap(*names):
        for name in names:
            keys.get_by_role("button", name=name, exact=True).tap()

    page.keyboard.type("seq -f line%g 200; cat -vT\n")
    expect(screen).to_contain_text("line200")
    tap("Esc", "Tab", "Up", "Left")
    page.keyboard.press("Enter")
    expect(screen).to_contain_text("^[^I^[[A^[[D")
    tap("Ctrl")
    page.keyboard.type("d(echo $((6 * 7))th; exec sleep 999)\n")
    expect(screen).to_contain_text("42th")
    tap("Ctrl+C")
    expect(screen).to_contain_text(re.compile(r"\^C.*[$#]"))
    photograph(page, "phone")

    finger, top = page.context.new_cdp_session(page), screen.bounding_box()["y"]
    for kind, down in (("Start", 20), ("Move", 100), ("Move", 220), ("End", None)):
        points = [{"x": 150, "y": top + down}] if down else []
        finger.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": points})
    expect(screen).not_to_contain_text("42th")

    notice = page.locator("#offline")
    page.context.set_offline(True)
    expect(notice).to_contain_text("cannot be reached")
    expect(state_of(page)).to_have_text("unknown")
    assert notice.bounding_box()["height"] < 40
    expect(page.get_by_role("group", name="CPU").locator("b")).to_have_text(re.compile("^\u2013"))
    photograph(page, "offline")
    server.process.send_signal(signal.SIGSTOP)
    try:
        page.context.set_offline(False)
        expect(notice).to_contain_text("does not answer")
        expect(state_of(page)).to_have_text("unknown")
    finally:
        server.process.send_signal(signal.SIGCONT)
    expect(state_of(page)).to_have_text("running")
    expect(notice).to_be_hidden()
