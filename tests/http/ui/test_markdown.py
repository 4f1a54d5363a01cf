"""The tree that /page/markdown makes of a reply."""

import json

import psutil
import pytest

from llama_serve.api.ui.markdown import MAX_CHARS
from llama_serve.text.markdown.renderer import Renderer
from tests.support.waiting import wait_until


@pytest.fixture
def blocks_of(team):
    return lambda text: team.post("/page/markdown", text=text).raise_for_status().json()["blocks"]


def outline(node):
    if isinstance(node, str):
        return node
    return f"{node.get('kind') or node['tag']}({''.join(map(outline, node['children']))})"


@pytest.mark.parametrize(
    "text",
    [
        "2**10 is 1024 and 3**2 is 9",
        "f(**kwargs) or g(**opts), f(*(1, 2)) or g(*[3])",
        "a*b*c and (a+b)*(c+d)*(e) and 2 * 3 * 4",
        "__init__ and __name__ == '__main__', snake_case_name",
        "<div>a</div> <script>b</script> <!-- c --> <https://d.test>",
        "src/*.py, lib/*.js and **/*.md; /* a */ b /* c */ COUNT(*), SUM(*)",
        r"\(x^2\) \[y\] \\server\share C:\*.txt \*a\* &amp; &#65;",
        "handlers[i](event) and queue[0]() and [a](javascript:alert(1))",
        "![a](https://b.test/c.png)",
        "[1]: https://a.test",
        "if a:\n  b",
        ">" * 50 + " deep",
    ],
)
def test_no_character_is_lost(blocks_of, text):
    assert [*map(outline, blocks_of(text))] == [f"p({text})"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("*a*, _b_ (**c**) ***d*** ~~e~~", "p(em(a), em(b) (strong(c)) em(strong(d)) s(e))"),
        (
            "**Note:** use **`f`**. 这是**重点**内容",
            "p(strong(Note:) use strong(code(f)). 这是strong(重点)内容)",
        ),
        ("[*a*](https://b.test/c_(d))!", "p(a(em(a))!)"),
        (
            "So:\n|a|b|\n|-|-|\n|c|`d|e`|",
            "p(So:)table(thead(tr(th(a)th(b)))tbody(tr(td(c)td(code(d|e)))))",
        ),
        (
            "```py\n\nif 1: # a\n```",
            "pre(span(\n)keyword(if)span( )number(1)span(: )comment(# a)span())",
        ),
        ("```unheard-of\nif\n```", "pre(span(if))"),
        ("```py\n\ufeffif", "pre(span(\ufeffif))"),  # Pygments would drop the first character.
    ],
)
def test_markdown_is_drawn(blocks_of, text, expected):
    assert "".join(map(outline, blocks_of(text))) == expected


def test_code_that_would_take_minutes_to_colour_is_left_plain(blocks_of):
    code = "a\n" * 90_000  # Pygments looks for a method's name from each line on.
    assert [*map(outline, blocks_of(f"# A\n```java\n{code}\n```"))] == [
        "h1(A)",
        f"pre(span({code}))",
    ]
    assert "keyword" in outline(*blocks_of("```java\nclass A {}"))


def test_an_overlong_text_is_refused(team):
    response = team.post("/page/markdown", text="a" * (MAX_CHARS + 1))
    assert response.status_code == 400
    assert f"the limit is {MAX_CHARS}" in response.text


def test_a_renderer_that_has_died_is_started_again():
    renderer, earlier = Renderer(), {*psutil.Process().children()}
    try:
        first = renderer.render("*a*")
        (child,) = {*psutil.Process().children()} - earlier
        child.kill()
        wait_until(lambda: child.status() == psutil.STATUS_ZOMBIE)
        assert renderer.render("*a*") == first
        assert outline(*json.loads(first)) == "p(em(a))"
    finally:
        renderer.close()
