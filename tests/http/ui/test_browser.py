"""The page in headless Chromium. One file, so that one browser serves all of it."""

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
from functools import partial

import pytest
import yaml
from playwright.sync_api import expect, sync_playwright

from llama_serve.ipc.messages import Occupancy, Output, Outputs
from tests.http.ui.names import HOST, MARKUP
from tests.support.scripted_server import END, LIMITS, Server, smollm_tokenizer
from tests.support.waiting import PATIENCE_S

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
        assert page.locator("img").count() == 0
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
        assert server.next_cancel().id == job.id
        expect(reply.locator("footer")).to_contain_text("stopped")

        say(page, "word " * 300)
        expect(reply.get_by_role("alert")).to_contain_text("maximum context length is 256")
        expect(page.get_by_label("Message")).to_have_value("word " * 300)

        page.get_by_role("button", name="New chat").click()
        page.locator("#chat-model").select_option("code")
        say(page, "Again")
        job = server.next_job()
        assert (job.model, prompt_of(job).count("<|im_start|>user")) == (1, 1)
        server.emit(job, [], "error", error="<u>It broke</u>")
        expect(page.get_by_role("alert")).to_have_text("<u>It broke</u>")
        expect(page.locator(".user")).to_have_text(["Again"])


def test_ranks_and_plots_follow_a_reply_under_way_even_on_a_phone(browser, server):
    server.script = None
    with visit(browser, f"{server.url}/", viewport={"width": 340, "height": 700}) as page:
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

        for view in ("Chat", "Prompt inspector", "Set-up"):
            page.get_by_role("link", name=view).press("Enter")
            expect(page.get_by_role("region", name=view)).to_be_visible()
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
