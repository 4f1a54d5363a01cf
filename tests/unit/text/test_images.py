"""Images in prompts, under templates that take image parts and under those that do not."""

from dataclasses import replace

import pytest

from llama_serve.errors import InputError
from llama_serve.ipc.images import ImageMarkers, Layout
from llama_serve.text.chat.images import Image
from llama_serve.text.chat.messages import Message
from llama_serve.text.load import read_model_text
from llama_serve.text.tokenizers.base import IMAGE_MARK
from tests.support.text_folders import smollm_folder

MARKERS = ImageMarkers("<filename>", "<gh_stars>", "<issue_start>", "<issue_closed>")
IMAGE = Image(b"digest", bytes, Layout(["[", "|", "]"], [2, 1]))
MESSAGES = [Message("user", f"A{IMAGE_MARK}B", images=(IMAGE,))]
FRAMED = "A<issue_start>[<gh_stars><gh_stars>|<gh_stars>]<issue_closed>B"


def build(template):
    prompts = read_model_text(smollm_folder(), chat_template=template).prompts
    prompts = replace(prompts, image_markers=MARKERS)
    prompt = prompts.from_rendered(prompts.render(MESSAGES), MESSAGES)
    return prompt, prompts.tokenizer


@pytest.mark.parametrize(
    "template",
    [
        "{{ '' + messages[0].content }}",  # fails on a list
        "{{ messages[0].content }}",  # prints the list
        "{% for part in messages[0].content %}{{ part.text or part }}{% endfor %}",
    ],
)
def test_a_template_without_image_parts_gets_the_markers_as_text(template):
    prompt, tokenizer = build(template)
    assert tokenizer.decode(prompt.tokens) == FRAMED
    rows = [at for at, token in enumerate(prompt.tokens) if token == tokenizer.markers[MARKERS.row]]
    assert [at for span in prompt.images[0].spans for at in range(*span)] == rows


def test_a_template_that_repeats_an_image_is_an_error():
    with pytest.raises(InputError, match="repeats"):
        build("{{ '' + messages[0].content }}{{ messages[0].content }}")
