"""The page in headless Chromium. One file, so that one browser serves all of it."""

import base64
import contextlib
import http.server
import json
import os
import re
import shlex
import shutil
import subprocess
import threading
import tomllib
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

import pytest
import tokenizers
import yaml
from markdown_it import MarkdownIt
from playwright.sync_api import expect, sync_playwright

from llama_serve.config.limits import MAX_IMAGE_BYTES
from llama_serve.ipc.messages import (
    Answer,
    Close,
    Load,
    Loaded,
    Locate,
    Occupancy,
    Open,
    Output,
    Outputs,
    TowerFiles,
)
from tests.http.accounts.team import Person
from tests.http.ui.names import HOST, MARKUP
from tests.support.scripted_server import END, LIMITS, Server, configured, smollm_tokenizer
from tests.support.text_folders import smollm_folder
from tests.support.vision_models import image_file, make_image, write_vision_model
from tests.support.waiting import PATIENCE_S, wait_until

PHONE = {"width": 340, "height": 700}
# As the first release that kept chats wrote it. Never change the file.
VERSION_1 = Path(__file__).with_name("chat_version_1.json").read_text()
FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync", "--no-proxy-server"),
    *("--disable-background-networking", "--disable-component-update"),
    f"--host-resolver-rules=MAP {HOST} 127.0.0.1",
]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not installed")
    expect.set_options(timeout=1000 * PATIENCE_S)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


@contextlib.contextmanager
def visit(browser, url, expected_errors="$^", **options):
    """Whatever a test does, the page must stay under its own address and log no error."""
    urls, errors = [], []
    with browser.new_context(**options) as context:
        page = context.new_page()
        page.on("request", lambda request: urls.append(request.url))
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.goto(url)
        yield page
        assert page.title() == "llama_serve"
        assert page.locator("img:not(.images > img, .thumbnail > img)").count() == 0
    base = url.rpartition("/")[0]
    assert [each for each in urls if not each.startswith(f"{base}/") or "?" in each] == []
    assert [error for error in errors if not re.search(expected_errors, error)] == []


def say(page, text):
    expect(page.locator("#send")).to_be_enabled()
    expect(page.locator("#send")).to_be_visible()
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def prompt_of(job):
    return smollm_tokenizer().decode(job.prompt, skip_special_tokens=False)


def press(place, name):
    place.get_by_role("button", name=name, exact=True).press("Enter")


def converse(page, server, encode, question, answer):
    server.script = [*encode(answer), END]
    say(page, question)
    return answered(page, server, answer)


def answered(page, server, answer):
    job = server.next_job()
    reply = page.locator(".assistant").last  # The page drew it before it sent the request.
    expect(reply).not_to_have_attribute("aria-busy", "true")
    expect(reply.locator(".body")).to_have_text(answer)
    return job


def pasted(page):
    """What the clipboard holds."""
    box = page.get_by_label("Message")
    box.fill("")
    box.press("Control+V")
    return box.input_value()


def stored(page):
    items = page.evaluate("({...localStorage})").items()
    return {key.rpartition(".")[2]: text for key, text in items if ".chat." in key}


def put(page, name, text):
    page.evaluate("item => localStorage.setItem(...item)", [f"llama_serve.chat.{name}", text])


def stored_texts(page):
    chats = map(json.loads, stored(page).values())
    return sorted([turn["content"] for turn in chat["turns"]] for chat in chats)


def delete(page, row):
    page.once("dialog", lambda dialog: dialog.accept())
    press(row, "Delete")


def exported(page, place, name):
    with page.expect_download() as download:
        press(place, name)
    return download.value.path().read_text()


def test_a_conversation_streams_stays_text_stops_and_starts_anew(browser, server, encode):
    server.script = None
    with visit(browser, f"{server.url}/", expected_errors="status of 400") as page:
        reply = page.locator(".assistant").last
        say(page, MARKUP)
        job = server.next_job()
        server.emit(job, encode("<think><i>Hm</i></think>Use `<b>` **now**:\n```html\n<script>"))
        expect(reply.locator(".code pre")).to_have_text("<script>")
        server.emit(job, [*encode(f"\n```\n{MARKUP} 🦙"), END], "stop", elapsed_s=2.1)
        expect(reply.locator(".body > p")).to_have_text(["Use <b> now:", f"{MARKUP} 🦙"])
        expect(reply.locator("strong")).to_have_text("now")
        expect(reply.locator(".reasoning p")).to_have_text("<i>Hm</i>")
        expect(reply.locator(".reasoning p")).to_be_hidden()
        expect(page.locator(".user")).to_have_text(MARKUP)
        speed = (len(encode(f"\n```\n{MARKUP} 🦙")) + 1) / 2
        expect(reply.locator("footer")).to_contain_text(f" · {speed:.1f} tokens/s")

        say(page, "Go on")
        job = server.next_job()
        assert f"{MARKUP} 🦙<|im_end|>\n<|im_start|>user\nGo on" in prompt_of(job)
        server.emit(job, encode("Well"))
        expect(reply).to_contain_text("Well")
        page.get_by_role("button", name="Stop").click()
        wait_until(lambda: was_cancelled(server, job))
        expect(reply.locator("footer")).to_contain_text("stopped")

        say(page, "word " * 300)
        expect(reply.get_by_role("alert")).to_contain_text("the model's context of 256.")
        expect(page.get_by_label("Message")).to_have_value("word " * 300)

        page.get_by_role("button", name="Start a new chat").click()
        expect(page.locator("#turns article")).to_have_count(0)
        page.locator("#chat-model").select_option("code")
        say(page, "Again")
        job = server.next_job()
        assert (job.model, prompt_of(job).count("<|im_start|>user")) == (1, 1)
        server.emit(job, [], "error", error="<u>It broke</u>")
        expect(page.get_by_role("alert")).to_have_text("<u>It broke</u>")
        expect(page.locator(".user")).to_have_text(["Again"])


LITERAL = "2**10 is 1024 and 3**2 is 9; f(**kwargs) or g(**opts); a*b*c __init__ <div>"
IMAGE = "![a](http://127.0.0.1:1/a.png) [b](javascript:alert(1))"


def test_markdown_is_drawn_whole_and_can_be_copied_while_it_streams(browser, server, encode):
    server.script = None
    pieces = [
        f"{LITERAL}\n\n{IMAGE}\n\n|a|b|\n|-|-:|\n|*c*|[d](https://{HOST}/)|\n\n> e\n\n7. f\n\n9",
        ". g\n\n- ```sh\n  ls\n  ```\n\nh\n\n~~~python\ndef f():",
        "\n    pass",
    ]
    with visit(browser, f"{server.url}/", color_scheme="dark") as page:
        say(page, "Hi")
        job, body = server.next_job(), page.locator(".body")
        server.emit(job, encode(pieces[0]))
        expect(body.locator("> p")).to_have_text([LITERAL, IMAGE, "9"])
        server.emit(job, encode(pieces[1]))
        expect(body.locator("pre")).to_have_text(["ls", "def f():"])
        expect(body.locator("> p")).to_have_text([LITERAL, IMAGE, "h"])
        expect(body.locator("td em, td.right a, blockquote")).to_have_text(["c", "d", "e"])
        expect(body.locator("a")).to_have_attribute("href", f"https://{HOST}/")
        expect(body.locator("ol")).to_have_count(1)
        expect(body.locator("li[value='7'], li[value='9'], ul code")).to_have_text(["f", "g", "ls"])
        expect(body.locator(".keyword")).to_have_css("color", "rgb(207, 156, 236)")

        body.get_by_role("button", name="Copy").last.hover()
        page.mouse.down()  # The block grows between the two halves of the click.
        server.emit(job, encode(pieces[2]))
        expect(body.locator(".keyword")).to_have_text(["def", "pass"])
        page.mouse.up()
        expect(page.get_by_role("button", name="Copied")).to_be_visible()
        assert pasted(page) == "def f():\n    pass"
        press(page, "Copy reply")
        expect(page.locator(".end").get_by_role("button", name="Copied")).to_be_visible()
        assert pasted(page) == "".join(pieces)


def test_a_reply_grows_as_written_until_the_renderer_answers(browser, server, encode):
    server.script, held = None, []
    with visit(browser, f"{server.url}/") as page:
        page.route("**/page/markdown", lambda route: held.append(route), times=1)
        say(page, "Hi")
        job, body = server.next_job(), page.locator(".body")
        server.emit(job, encode("One"))
        expect(body).to_have_text("One")
        server.emit(job, encode(" *two*"))
        expect(body).to_have_text("One *two*", timeout=5000)  # before the page gives up waiting
        held[0].continue_()
        expect(body.locator("em")).to_have_text("two")


def test_large_text_leaves_room_to_write_and_cuts_off_nothing(browser, server):
    with visit(browser, f"{server.url}/") as page:
        sizes = {"fontSizes": {"standard": 32}}
        page.context.new_cdp_session(page).send("Page.setFontSizes", sizes)
        page.reload()
        expect(page.locator("#send")).to_have_css("font-size", "28px")
        assert page.locator("#conversation").bounding_box()["width"] > 1000
        expect(page.locator("#send")).to_be_in_viewport(ratio=1)
        page.set_viewport_size(PHONE)
        assert page.locator("h1").bounding_box()["height"] < 2 * 32
        assert page.evaluate("document.documentElement.scrollWidth") == 340
        assert page.locator("#send").evaluate(
            "send => send.scrollWidth <= send.clientWidth && send.scrollHeight <= send.clientHeight"
        )


def test_a_long_reply_is_followed_unless_the_reader_scrolls_up(browser, server, encode):
    server.script = None
    with visit(browser, f"{server.url}/", viewport={"width": 900, "height": 450}) as page:
        say(page, "Hi")
        job, lines = server.next_job(), page.locator(".body p")

        def grow(word):
            server.emit(job, encode(f"{word}\n\n" * 12))
            expect(lines.filter(has_text=word)).to_have_count(12)

        grow("one")
        page.get_by_role("link", name="Set-up").click()
        grow("two")
        page.get_by_role("link", name="Chat").click()
        expect(lines.last).to_be_in_viewport()
        page.get_by_label("Message").fill("1\n2\n3\n4")
        grow("three")
        expect(lines.last).to_be_in_viewport()
        page.get_by_role("log").press("Home")
        expect(lines.first).to_be_in_viewport()
        grow("four")
        expect(lines.first).to_be_in_viewport()
        expect(lines.last).not_to_be_in_viewport()


def was_cancelled(server, job):
    """An earlier test's page may have closed with a job running, whose Cancel comes late."""
    return job.id in [cancel.id for cancel in [*server.cancels.queue]]


def test_a_long_prompt_is_sent_once_shows_its_progress_and_stops_at_esc(browser, server, encode):
    server.script = None
    with visit(browser, f"{server.url}/", viewport=PHONE) as page:
        expect(page.get_by_label("Message")).to_be_focused()
        page.keyboard.insert_text("word " * 100)
        page.locator("#send").dblclick()
        job = server.next_job()
        expect(page.locator(".queue .figure")).to_have_text("1 running, 0 waiting")
        expect(page.locator("#models")).to_contain_text("Requests hold a part of")
        assert server.jobs.empty() and not was_cancelled(server, job)

        server.emit(job, [], num_processed=64)
        size = len(job.prompt)
        expect(page.locator("footer")).to_have_text(f"Reading the prompt: 64 of {size} tokens")
        expect(page.get_by_role("progressbar")).to_have_attribute("value", "64")
        server.emit(job, encode("Well"))
        expect(page.locator("#context")).to_have_text(f"Context: {size + 1} of 256 tokens")
        expect(page.get_by_role("progressbar")).to_be_hidden()
        page.get_by_role("log").press("Escape")
        wait_until(lambda: was_cancelled(server, job))


def test_another_llama_serve_shows_its_progress_too(browser, server, shared_server, encode):
    shared_server.script = None
    with visit(browser, f"{server.url}/") as page:
        page.locator("#chat-model").select_option("far")
        say(page, "Hi")
        job = shared_server.next_job()
        shared_server.emit(job, [], num_processed=16)
        expect(page.locator("footer")).to_contain_text(f"16 of {len(job.prompt)} tokens")
        shared_server.emit(job, [END], "stop")
        expect(page.locator("#chat-note")).to_have_text("The model wrote no answer.")
        expect(page.get_by_label("Message")).to_have_value("Hi")


def test_chats_outlive_a_reload_and_are_searched_exported_and_deleted(browser, server, encode):
    with visit(browser, f"{server.url}/") as page:
        titles, rows = page.locator("#chat-list .title"), page.locator("#chat-list li")
        converse(page, server, encode, MARKUP, "A llama")
        press(page, "New chat")
        server.script = None
        say(page, "Second")
        server.emit(server.next_job(), encode("Half a reply"))
        expect(page.locator(".body")).to_have_text("Half a reply")
        page.reload()
        expect(page.locator(".user, .body")).to_have_text(["Second", "Half a reply"])
        expect(titles).to_have_text(["Second", MARKUP])

        page.get_by_label("Search chats").fill("LLAMA")
        expect(titles).to_have_text([MARKUP])
        titles.press("Enter")
        expect(page.locator(".user, .body")).to_have_text([MARKUP, "A llama"])
        document = exported(page, rows, "Export")
        assert document.endswith(f"## user\n\n{MARKUP}\n\n## assistant\n\nA llama\n")
        everything = json.loads(exported(page, page, "Export all as JSON"))
        assert [chat["turns"][0]["content"] for chat in everything] == ["Second", MARKUP]

        page.once("dialog", lambda dialog: dialog.dismiss())
        press(rows, "Delete")
        assert len(stored(page)) == 2
        delete(page, rows)
        expect(page.locator("#turns article")).to_have_count(0)
        assert stored_texts(page) == [["Second", "Half a reply"]]


def test_version_1_opens_on_a_phone_and_unreadable_chats_are_left_alone(browser, server, encode):
    others = {"newer": '{"version": 2, "tree": []}', "torn": VERSION_1[:99]}
    with visit(browser, f"{server.url}/", viewport=PHONE) as page:
        for name, text in (others | {"old": VERSION_1}).items():
            put(page, name, text)
        page.reload()
        press(page, "Chats")
        expect(page.get_by_role("button", name="Saved by a newer release")).to_be_disabled()
        expect(page.get_by_role("button", name="Damaged")).to_be_disabled()
        press(page, "What is this?")
        expect(page.locator(".file summary, .user, .reasoning p, strong, footer")).to_have_text(
            [
                *("a.py", "What is this?", "It is Python.", "assignment"),
                "9 tokens · 12.5 tokens/s · 16 of 40 prompt tokens cached · "
                "cut off at the length limit",
            ]
        )
        job = converse(page, server, encode, "Why?", "So")
        assert (job.model, job.sampling.temperature, job.max_tokens) == (1, 0.5, 9)
        assert "Be brief.<|im_end|>\n<|im_start|>user\nFile: a.py\n```\nx = 1\n```" in prompt_of(
            job
        )
        now = stored(page)
        assert len(json.loads(now.pop("old"))["turns"]) == 4
        assert now == others


def test_a_turn_is_edited_or_asked_again(browser, server, encode):
    with visit(browser, f"{server.url}/") as page:

        def edit(article, text):
            press(article, "Edit")
            page.get_by_label("Edited text").fill(text)
            page.keyboard.press("Enter")

        converse(page, server, encode, "Q1", "A1")
        edit(page.locator(".assistant"), "Mended")
        first = converse(page, server, encode, "Q2", "A2")
        assert "Mended<|im_end|>" in prompt_of(first)

        server.script = None
        press(page.locator(".assistant").last, "Ask again")
        server.emit(server.next_job(), [], "error", error="It broke")
        expect(page.get_by_role("alert")).to_have_text("It broke")
        expect(page.locator(".body")).to_have_text(["Mended", "A2"])

        server.script = [*encode("Other"), END]
        press(page.locator(".assistant").last, "Ask again")
        assert answered(page, server, "Other").prompt == first.prompt
        edit(page.locator(".question").first, "Q3")
        assert "Q1" not in prompt_of(answered(page, server, "Other"))
        expect(page.locator("#chat-note")).to_contain_text("new chat")
        assert stored_texts(page) == [["Q1", "Mended", "Q2", "Other"], ["Q3", "Other"]]


def test_two_tabs_share_a_chat_and_neither_overwrites_the_other(browser, server, encode):
    with visit(browser, f"{server.url}/") as page:
        converse(page, server, encode, "Q", "A")
        other = page.context.new_page()
        other.goto(page.url)
        press(other, "Q")
        (exporter := other.get_by_role("button", name="Export", exact=True)).focus()
        converse(page, server, encode, "R", "B")
        expect(other.locator(".user")).to_have_text(["Q", "R"])
        expect(exporter).to_be_focused()  # although the list has been drawn again

        server.script = None
        say(page, "Slow")
        slow = server.next_job()
        converse(other, server, encode, "Quick", "C")
        expect(page.locator("#stop")).to_be_visible()
        server.emit(slow, [*encode("D"), END], "stop")
        expect(page.locator("#chat-note")).to_contain_text("now a copy")
        assert stored_texts(page) == [[*"QARB", "Quick", "C"], [*"QARB", "Slow", "D"]]

        newer = '{"version": 2}'
        (name,) = (name for name, text in stored(page).items() if "Slow" in text)
        put(other, name, newer)
        expect(page.locator("#chat-list li")).to_have_count(3)
        assert newer in stored(page).values()
        assert sum("Slow" in text for text in stored(page).values()) == 1


def test_full_storage_is_told_and_the_chat_is_saved_once_there_is_room(browser, server, encode):
    fill = """() => {
        for (let size = 2 ** 23, n = 0; size >= 1; n++)
            try { localStorage.setItem(`ballast${n}`, "x".repeat(size)) } catch { size /= 2 }
    }"""
    with visit(browser, f"{server.url}/") as page:
        converse(page, server, encode, "An old and rather long question", "A")
        page.evaluate(fill)
        press(page, "New chat")
        converse(page, server, encode, "New", "B")
        expect(page.get_by_role("alert")).to_contain_text("storage is full")
        assert not page.evaluate("dispatchEvent(new Event('beforeunload', {cancelable: true}))")
        press(page, "New chat")
        rows = page.locator("#chat-list li")
        expect(rows.first).to_contain_text("NewNot saved")
        delete(page, rows.last)
        expect(page.get_by_role("alert")).to_be_hidden()
        assert stored_texts(page) == [["New", "B"]]


def hand_over(place, how, files, texts=()):
    """Paste or drop files, each with a name, a type and bytes, and text of the types in `texts`."""
    script = """(place, [how, files, texts]) => {
        const data = new DataTransfer();
        for (const [name, type, bytes] of files)
            data.items.add(new File([new Uint8Array(bytes)], name, {type}));
        for (const type of texts) data.setData(type, "text");
        const init = {bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data};
        return place.dispatchEvent(new (how === "paste" ? ClipboardEvent : DragEvent)(how, init));
    }"""
    files = [[name, kind, [*data]] for name, kind, data in files]
    is_left_to_the_browser = place.evaluate(script, [how, files, [*texts]])
    return not is_left_to_the_browser


def test_settings_and_text_files_reach_the_model_and_other_files_do_not(browser, server, encode):
    with visit(browser, f"{server.url}/", viewport=PHONE) as page:
        box = page.get_by_label("Message")
        others = [("b.png", "image/png", [1]), ("b.heic", "image/heic", [1])]
        hand_over(box, "paste", [("a.md", "", b"```\n"), *others])
        expect(page.locator("#refusals")).to_have_text(
            "b.png is damaged. b.heic is not a PNG, JPEG, WebP or GIF image."
        )
        dropped = [["c.txt", "", [*"é".encode("utf-16")]], ["d.bin", "", [0]], ["e.txt", "", [65]]]
        hand_over(box, "drop", dropped)
        expect(page.locator("#refusals")).to_contain_text("d.bin is not a text file")
        press(page, "Remove e.txt")
        large = {"name": "f.log", "mimeType": "text/plain", "buffer": b"a" * (2**20 + 1)}
        page.locator("#file-chooser").set_input_files(large)
        expect(page.locator("#refusals")).to_have_text("f.log is over 1 MiB.")

        press(page, "Settings")
        page.get_by_label("System prompt").fill("Be brief.")
        page.locator("#settings").get_by_label("Thinking").select_option("off")
        numbers = {"Temperature": 0, "Top p": 5, "Top k": 7, "Min p": 0.25, "Seed": 3}
        for label, number in (numbers | {"Repeat penalty": 1.5, "Max tokens": 9}).items():
            page.get_by_label(label).fill(str(number))
        say(page, "Hi")
        expect(page.get_by_label("Top p")).to_be_focused()  # It is out of range.
        page.get_by_label("Top p").fill("0.5")
        assert page.evaluate("document.documentElement.scrollWidth") == 340
        with page.expect_request("**/chat/completions") as sent:
            job = converse(page, server, encode, "Hi", "Hello")
        assert sent.value.post_data_json["chat_template_kwargs"] == {"enable_thinking": False}
        names = ("temperature", "top_p", "top_k", "min_p", "seed", "repeat_penalty")
        assert [getattr(job.sampling, name) for name in names] == [0, 0.5, 7, 0.25, 3, 1.5]
        assert job.max_tokens == 9
        assert prompt_of(job).startswith(
            "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n"
            "File: a.md\n````\n```\n````\n\nFile: c.txt\n```\né\n```\n\nHi<|im_end|>"
        )


@pytest.fixture(scope="module")
def studio(tmp_path_factory):
    """A model that sees, with a real tower, beside one that does not."""
    write_vision_model("qwen3_5", folder := tmp_path_factory.mktemp("qwen"))
    toml = 'dtype = "float32"\n[models.eyes]\nmodel = "a"\n[models.blind]\nmodel = "b"'
    server = Server(**configured(tmp_path_factory.mktemp("studio"), toml))
    try:
        tower = TowerFiles(str(folder), is_required=True)
        assert server.load(folder, "eyes", tower=tower) == server.load(folder, "blind") == Loaded()
        for _ in range(2):
            server.pipe.send(LIMITS)
        wait_until(lambda: server.http.get("/health").status_code == 200)
        tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        server.answer = [*tokenizer.encode("Seen").ids, tokenizer.token_to_id("<|im_end|>")]
        yield server
    finally:
        assert "Traceback" not in server.read_log()


@pytest.fixture
def seeing(studio):
    return studio.reset(studio.answer)


def image(name, width=32, height=16):
    """A file to hand over. The model's grid for it is an eighth of each side."""
    kind = name.rpartition(".")[2]
    return name, f"image/{kind}", image_file(make_image(0, width, height), kind)


def url_of(file):
    return f"data:{file[1]};base64,{base64.b64encode(file[2]).decode()}"


def pick(page, how, *files):
    with page.expect_file_chooser() as chooser:
        how(page.get_by_role("button", name="Attach"))
    fields = ("name", "mimeType", "buffer")
    chooser.value.set_files([dict(zip(fields, file, strict=True)) for file in files])


def grids_sent(page, server):
    """Wait for the scripted answer, and give the rows and columns of its job's images."""
    return [each.grid for each in answered(page, server, "Seen").images]


def expect_drawn(place, *widths):
    images = place.locator("img")
    expect(images).to_have_count(len(widths))
    for index, width in enumerate(widths):
        expect(images.nth(index)).to_have_js_property("naturalWidth", width)


def expect_stored_images(page, number):
    script = """() => new Promise(resolve => {
        indexedDB.open("llama_serve").onsuccess = ({target: {result: database}}) =>
            database.transaction("images").objectStore("images").count().onsuccess =
                ({target}) => resolve(target.result);
    })"""
    wait_until(lambda: page.evaluate(script) == number)


def test_images_are_pasted_dropped_picked_sent_kept_and_exported(browser, seeing):
    files = [image("a[1].png"), image("b.jpeg", 16, 32), image("c.webp", 48), image("d.gif", 16)]
    grids = [(2, 4), (4, 2), (2, 6), (2, 2)]
    with visit(browser, f"{seeing.url}/") as page:
        box, question = page.get_by_label("Message"), page.locator(".question")
        assert not hand_over(box, "paste", [image("cells.png")], ["text/plain", "text/html"])
        assert hand_over(page.get_by_role("log"), "paste", files[:1], ["text/html"])
        hand_over(page.locator("aside"), "drop", [files[1], image("wrong.png")])
        pick(page, lambda attach: attach.press("Enter"), *files[2:])
        press(page, "Remove wrong.png")
        expect(box).to_be_focused()
        expect_drawn(page.locator(".tray"), 32, 16, 48, 16)

        seeing.script = None
        say(page, "What?")
        job = seeing.next_job()
        assert [each.grid for each in job.images] == grids
        expect(page.locator("footer")).to_have_text("Waiting for the model to read the images…")
        expect(page.locator(".tray img")).to_have_count(0)
        seeing.emit(job, seeing.answer[:-1])
        expect(page.locator(".body")).to_have_text("Seen")
        page.reload()  # in mid-reply
        expect_drawn(question, 32, 16, 48, 16)
        assert "base64" not in str(stored(page))

        seeing.script = seeing.answer
        expect(page.locator("#send")).to_be_enabled()
        press(page, "Ask again")
        assert answered(page, seeing, "Seen").images == job.images

        rows, search = page.locator("#chat-list li"), page.get_by_label("Search chats")
        search.fill("image-")  # as in an image's id
        expect(rows).to_have_text("No chat matches.")
        search.fill("C.WEBP")
        document = MarkdownIt().render(exported(page, rows, "Export"))
        assert re.findall('<img src="(.*?)"', document) == [*map(url_of, files)]
        (chat,) = json.loads(exported(page, page, "Export all as JSON"))
        assert [each["url"] for each in chat["turns"][0]["images"]] == [*map(url_of, files)]

        press(question, "Edit")
        press(page, "Remove b.jpeg")
        page.get_by_label("Edited text").fill("")
        page.keyboard.press("Enter")
        assert grids_sent(page, seeing) == [grids[0], *grids[2:]]
        expect_stored_images(page, 3)

        say(page, "And?")
        assert len(grids_sent(page, seeing)) == 3
        press(page.locator(".assistant").first, "Ask again")  # A second chat shares the images.
        grids_sent(page, seeing)
        expect(rows.locator(".title")).to_have_text(["a[1].png"] * 2)
        delete(page, rows.last)
        expect_stored_images(page, 3)
        delete(page, rows)
        expect_stored_images(page, 0)


def test_on_a_phone_a_model_that_cannot_see_says_so_and_the_draft_stays(browser, seeing):
    with visit(browser, f"{seeing.url}/", viewport=PHONE, is_mobile=True, has_touch=True) as page:
        box, menu, warning = map(page.locator, ["#message", "#chat-model", "#blind-note"])
        expect(menu.locator("option")).to_have_text(["eyes · sees images", "blind"])
        expect(page.locator(".model", has_text="sees images").locator("h3")).to_contain_text("eyes")
        menu.select_option("blind")
        pick(page, lambda attach: attach.tap(), image("a.png"))
        expect(warning).to_have_text("blind cannot see images. Remove them, or choose eyes.")
        box.fill("What?")
        box.press("Enter")  # A touch keyboard has no other key for a new line.
        page.locator("#send").tap()
        expect(page.locator("#chat-note")).to_contain_text("Not sent")
        expect(box).to_have_value("What?\n")

        menu.select_option("eyes")
        expect(warning).to_be_hidden()
        press(page, "Send")  # A tap this soon after the last would be a double click.
        assert grids_sent(page, seeing) == [(2, 4)]
        assert page.evaluate("document.documentElement.scrollWidth") == 340

        menu.select_option("blind")
        expect(warning).to_contain_text("cannot see this chat's images")
        box.fill("Go on")
        press(page, "Send")
        assert grids_sent(page, seeing) == []

        page.get_by_role("link", name="Set-up").tap()
        press(page, "opencode")
        config = json.loads(page.locator("#recipe code").text_content())
        models = config["provider"]["llama_serve"]["models"]
        assert "image" in models["eyes"]["modalities"]["input"]
        assert "modalities" not in models["blind"]


def test_a_refused_image_is_named_and_can_be_taken_back(browser, seeing, tmp_path):
    name, kind, data = image("cut.png", 64, 64)
    with visit(browser, f"{seeing.url}/", "status of 400") as page:
        box = page.get_by_label("Message")
        (big := tmp_path / "big.png").write_bytes(bytes(MAX_IMAGE_BYTES + 1))
        page.locator("#file-chooser").set_input_files(big)
        expect(page.locator("#refusals")).to_have_text("big.png is over 32 MiB.")

        held = []
        page.route("**/chat/completions", lambda route: held.append(route), times=1)
        hand_over(box, "drop", [image("good.png"), (name, kind, data[: len(data) // 2])])
        say(page, "What?")
        expect_stored_images(page, 2)
        box.fill("Typed meanwhile")
        held[0].continue_()
        expect(page.get_by_role("alert")).to_contain_text("cut.png is truncated")
        expect(box).to_have_value("What?\n\nTyped meanwhile")
        expect_stored_images(page, 0)
        press(page, "Remove cut.png")
        page.keyboard.press("Enter")
        assert grids_sent(page, seeing) == [(2, 4)]
        expect(page.locator(".question img")).to_have_attribute("alt", "good.png")


def test_images_that_the_browser_has_no_room_for_or_has_lost_are_told(browser, seeing):
    with visit(browser, f"{seeing.url}/") as page:
        tools, rows = page.context.new_cdp_session(page), page.locator("#chat-list li")
        tools.send("Storage.overrideQuotaForOrigin", {"origin": seeing.url, "quotaSize": 1})
        hand_over(page.get_by_label("Message"), "drop", [image("a.png")])
        say(page, "What?")
        assert grids_sent(page, seeing) == [(2, 4)]
        expect(page.get_by_role("alert")).to_contain_text("storage is full")
        assert not page.evaluate("dispatchEvent(new Event('beforeunload', {cancelable: true}))")
        assert "data:image/png" in exported(page, rows, "Export")

        tools.send("Storage.overrideQuotaForOrigin", {"origin": seeing.url})
        say(page, "And?")
        grids_sent(page, seeing)
        expect_stored_images(page, 1)
        expect(page.get_by_role("alert")).to_be_hidden()

        tools.send(
            "Storage.clearDataForOrigin", {"origin": seeing.url, "storageTypes": "indexeddb"}
        )
        page.reload()
        expect(page.locator(".images")).to_have_text("a.png is no longer in this browser")
        say(page, "Still?")
        assert grids_sent(page, seeing) == []
        assert stored_texts(page) == [["What?", "Seen", "And?", "Seen", "Still?", "Seen"]]


def test_ranks_and_plots_follow_a_reply_under_way_even_on_a_phone(browser, server):
    server.script = None
    with visit(browser, f"{server.url}/", viewport=PHONE) as page:
        expect(page.locator(".model h3 span:first-child")).to_have_text([MARKUP, "code", "far"])
        expect(page.locator(".ranks li")).to_have_text(
            [
                "Rank 0cuda:0 · layers 0–29 · 3–6 headsweights 140 MiBKV cache up to 1.5 GiB",
                "Rank 1cuda:1 · layers 0–29 · 4 headsweights 130 MiBKV cache up to 512 MiB",
            ]
        )
        expect(page.locator(".model")).to_contain_text(
            ["context 256", "transformers worker", "1 of 1 up"]
        )

        connection = server.begin("/completion", prompt=[5, 6, 7, 8], n=3, stream=True)
        output = Output(server.next_job().id, [100] * 50, 3, 0.1)
        server.pipe.send(Outputs([output], {0: Occupancy(1, 2, 1024)}))
        expect(page.locator(".speed .figure")).to_have_text(re.compile(r"^[1-9]"))
        expect(page.locator(".queue .figure")).to_have_text("1 running, 2 waiting")
        expect(page.locator(".cache .figure")).to_have_text("75%")
        expect(page.locator("#models")).to_contain_text("hold 1,024 of the cache's 4,096")
        assert page.locator(".speed path").bounding_box()["height"] > 20
        connection.close()

        for view in ("Chat", "Inspector", "Set-up", "Admin"):
            page.get_by_role("link", name=view).press("Enter")
            expect(page.get_by_role("region", name=view, exact=True)).to_be_visible()
            assert page.evaluate("document.documentElement.scrollWidth") == 340


def test_the_inspector_reads_its_examples_and_pasted_markup(browser, server):
    with visit(browser, f"{server.url}/#inspector", viewport={"width": 900, "height": 400}) as page:
        found = page.locator(".reading .tag")
        for example, format_name, parts in [
            ("Llama 2 chat", "llama2", ["system", "user", "assistant", "user", "assistant"]),
            ("An edit", "gemma", ["user", "assistant"]),
            ("Autocomplete", "infill:starcoder", ["prefix", "suffix"]),
            ("Plain text", "raw", []),
            ("A quoted marker", "llama2", ["user", "assistant"]),
        ]:
            page.get_by_role("button", name=example).click()
            expect(found).to_have_text(format_name)
            assert page.locator(".reading dt").all_text_contents() == parts
        assert page.locator("mark").all_text_contents().count("<|im_end|>") == 2
        assert page.locator(".seen pre").text_content().count("<|im_end|>") == 3
        assert page.locator("#prompt").bounding_box()["height"] > 100  # not squeezed by the result

        prompt = f"### Instruction:\n{MARKUP}\n\n### Response:\n"
        page.locator("#prompt").fill(prompt)
        expect(page.locator(".reading dd")).to_have_text([MARKUP, ""])
        job = server.job_for("/completion", prompt=prompt)
        assert page.locator(".seen pre").text_content() == prompt_of(job)
        expect(page.locator(".seen .tag")).to_have_text(f"{len(job.prompt)} tokens")


def test_the_inspector_reads_a_raw_reply_once_the_server_is_back(browser, server):
    with visit(browser, f"{server.url}/#inspector", "net::ERR_FAILED") as page:
        page.route("**/read_reply", lambda route: route.abort(), times=1)
        press(page, "A reply")
        call = '<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>'
        with page.expect_event("requestfailed"):
            page.get_by_label("Raw reply").fill(f"<think>Hm</think>{MARKUP}{call}")
        expect(page.locator(".reading dt")).to_have_text(["reasoning", "text", "call of f"])
        expect(page.locator(".reading dd")).to_have_text(["Hm", MARKUP, '{"a": 1}'])
        page.get_by_label("The request's tools").fill("[{")
        expect(page.locator("#inspection")).to_contain_text("The tools are not JSON")


@pytest.fixture(scope="module")
def office(tmp_path_factory):
    folder = tmp_path_factory.mktemp("office")
    database = f"sqlite:///{folder}/team.db"
    toml = f"""
        admin_key = "sk-admin"
        database = "{database}"
        [models.smol]
        model = "smol"
        [models.spare]
        model = "spare"
        load = "on_demand"
    """
    server = Server(**configured(folder, toml))
    try:
        server.start().person = Person(database, "--requests_per_minute", 1)
        yield server
    finally:
        assert "Traceback" not in server.read_log()


def give_key(page, label, key):
    page.get_by_label(label, exact=True).fill(key)
    page.keyboard.press("Enter")


def test_views_say_that_they_need_the_key_and_go_on_once_they_have_it(browser, office):
    with visit(browser, f"{office.url}/#setup", "status of 401") as page:
        press(page, "OpenAI SDK")
        expect(page.locator("#recipe")).to_contain_text("need the key")
        expect(page.locator("#recipe code")).to_have_count(0)
        page.get_by_role("link", name="Inspector").click()
        press(page, "An edit")
        expect(page.locator("#inspection")).to_have_text("Invalid API Key")
        give_key(page, "This server needs a key.", "wrong")
        give_key(page, "That key was refused.", "wrong")
        give_key(page, "That key was refused too (attempt 2).", office.person.key)
        expect(page.locator(".reading .tag")).to_have_text("gemma")
        expect(page.locator("#recipe")).to_contain_text('"smol"')


def test_markdown_costs_a_key_nothing(office):
    person = Person(office.person.url, "--requests_per_minute", 1)
    for headers, status in [({}, 401), *[(person.headers, 200)] * 3]:
        response = office.http.post("/page/markdown", json={"text": "a"}, headers=headers)
        assert response.status_code == status
    assert person.charged() == (0, 0)


def test_an_admin_cancels_loads_unloads_and_sees_usage(browser, office):
    today, first, second = datetime.now(UTC), office.person, Person(office.person.url)
    first.charge(300, today)
    second.charge(100, today)
    second.charge(100, yesterday := today - timedelta(days=1))

    def answer(kind, result=None):
        order = office.answers.get(timeout=PATIENCE_S)
        assert isinstance(order, kind)
        office.pipe.send(Answer(order.id, result))

    with visit(browser, f"{office.url}/", "status of (401|403|410)") as page:
        give_key(page, "This server needs a key.", first.key)
        expect(page.get_by_label("Message")).to_be_focused()
        say(page, "Hi")
        job = office.next_job()
        page.get_by_role("link", name="Admin").press("Enter")
        expect(page.locator("#admin-refusal")).to_contain_text("needs its admin key")
        give_key(page, "Admin key", "sk-admin")
        expect(page.locator("#requests b")).to_have_text(f"{first.name} · smol · queued")
        expect(page.locator("#usage .key")).to_have_text(
            [f"{first.name} 300", f"{second.name} 200"]
        )
        bars = page.locator(".days span")
        heights = bars.evaluate_all("bars => bars.map(bar => [bar.title, bar.offsetHeight])")
        assert heights == [
            [f"{yesterday:%F}, {second.name}: 100 tokens", 35],
            [f"{today:%F}, {first.name}: 300 tokens", 105],
            [f"{today:%F}, {second.name}: 100 tokens", 35],
        ]
        page.get_by_role("button", name="Cancel").press("Enter")
        assert office.next_cancel().id == job.id
        expect(page.locator(".failure")).to_have_text("An admin cancelled the request")

        press(page, "Load spare")
        answer(Locate, Load("spare", str(smollm_folder())))
        answer(Open, LIMITS)
        expect(page.locator("#admin-models p").last).to_have_text("chat · Loaded")
        expect(page.get_by_text("No request is running")).to_be_visible()
        page.keyboard.press("Enter")  # The button has kept the focus, and now unloads.
        answer(Close)
        expect(page.locator("#admin-models p").last).to_have_text("chat · Not loaded")


def test_recipes_work_and_copy_over_plain_http_under_a_prefix(browser, server):
    address = f"http://{HOST}:{server.port}/team/llm"
    with visit(browser, f"{address}/index.html#setup") as page:
        assert page.evaluate("isSecureContext") is False

        def recipe(client, block=0):
            page.get_by_role("button", name=client).click()
            return page.locator("#recipe code").nth(block).text_content()

        expect(page.locator("#state")).to_have_text("Ready")
        models = yaml.safe_load(recipe("Continue"))["models"]
        assert [(each["model"], each["roles"][0], each["apiBase"]) for each in models] == [
            (name, role, f"{address}/v1")
            for name, role in [(MARKUP, "chat"), ("code", "autocomplete"), ("far", "chat")]
        ]
        codex = tomllib.loads(recipe("Codex CLI"))
        assert codex["model"] == MARKUP
        assert codex["model_providers"][codex["model_provider"]]["base_url"] == f"{address}/v1"
        exports = set(shlex.split(recipe("Claude Code")))
        assert {f"ANTHROPIC_MODEL={MARKUP}", f"ANTHROPIC_DEFAULT_SONNET_MODEL={MARKUP}"} <= exports
        assert shlex.split(recipe("aider", 1))[-1] == f"openai/{MARKUP}"
        opencode = json.loads(recipe("opencode"))
        assert opencode["model"] == f"llama_serve/{MARKUP}"
        contexts = [
            models[0]["defaultCompletionOptions"]["contextLength"],
            codex["model_context_window"],
            opencode["provider"]["llama_serve"]["models"][MARKUP]["limit"]["context"],
            json.loads(recipe("aider"))[f"openai/{MARKUP}"]["max_input_tokens"],
        ]
        assert contexts == [LIMITS.max_seq_len] * 4
        assert f"CLAUDE_CODE_MAX_CONTEXT_TOKENS={LIMITS.max_seq_len}" in exports
        assert "'model_fim': 'code'" in recipe("llama.vim")
        exec(recipe("OpenAI SDK").replace(HOST, "127.0.0.1"), names := {})
        names["client"].close()
        assert names["reply"].choices[0].message.content == "The quick brown fox"
        command = recipe("curl")
        printed = subprocess.check_output(["sh", "-c", command.replace(HOST, "127.0.0.1")])
        assert json.loads(printed)["model"] == MARKUP

        page.get_by_role("button", name="Copy").click()
        expect(page.get_by_role("button", name="Copied")).to_be_visible()
        page.get_by_role("link", name="Chat").click()
        page.get_by_label("Message").press("Control+V")
        expect(page.get_by_label("Message")).to_have_value(command)


def test_it_asks_for_a_key_waits_for_the_model_and_outlives_a_restart(browser, encode):
    key, errors = "sécret", "status of (401|503)|net::ERR_"
    with contextlib.ExitStack() as stack:
        first = Server(api_key=(key,))
        stop_first = stack.enter_context(contextlib.ExitStack())
        stop_first.callback(first.stop)
        page = stack.enter_context(visit(browser, f"{first.url}/", errors))
        state = page.locator("#state")
        page.get_by_label("This server needs a key").fill("wrong")
        page.keyboard.press("Enter")
        page.get_by_label("That key was refused").fill(key)
        page.keyboard.press("Enter")
        expect(state).to_have_text("Loading")
        expect(page.locator("#send")).to_be_disabled()
        first.start()
        expect(state).to_have_text("Ready")
        assert "apiKey: YOUR_KEY" in page.locator("#recipe").text_content()
        assert key not in page.content()

        say(page, "Hi")
        first.emit(first.next_job(), encode("Hello"))
        expect(page.locator(".assistant")).to_contain_text("Hello")
        stop_first.close()
        expect(page.get_by_role("alert")).to_be_visible()
        expect(state).to_have_text("Not answering")

        second = Server(first.port, api_key=(key,))
        stack.callback(second.stop)
        second.start().script = [*encode("Back"), END]
        expect(page.locator("#notice")).to_be_hidden()
        say(page, "There?")
        expect(page.locator(".assistant").last).to_contain_text("Back")
        page.get_by_role("button", name="Forget key").click()
        expect(state).to_have_text("Key needed")


@pytest.fixture
def foreign_origin(tmp_path):
    (tmp_path / "index.html").write_text("<!doctype html><title>Another site</title><body>")
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as site:
        threading.Thread(target=site.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{site.server_port}"
        site.shutdown()


def test_another_origin_can_neither_run_a_job_nor_frame_the_page(browser, server, foreign_origin):
    # A browser sends this one without asking the server first.
    post = """url => fetch(url, {method: "POST", mode: "no-cors", body: '{"prompt": "Hi"}'})"""
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(foreign_origin)
        with page.expect_response(f"{server.url}/completion") as refusal:
            page.evaluate(post, f"{server.url}/completion")
        assert refusal.value.status == 403
        with page.expect_console_message(lambda message: "frame-ancestors" in message.text):
            page.set_content(f'<iframe src="{server.url}/"></iframe>')
        assert server.jobs.empty()

        page.goto(server.url)
        page.evaluate(post, f"{server.url}/completion")
        assert prompt_of(server.next_job()) == "Hi"
