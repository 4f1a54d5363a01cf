"""A template that writes BOS, over a tokenizer that would add one too."""

from transformers import PreTrainedTokenizerFast

from tests.support import text_folders
from tests.support.scripted_server import MESSAGES

TEMPLATE = "{{ bos_token }}{% for m in messages %}[INST] {{ m.content }} [/INST]{% endfor %}"


def test_a_chats_ids_are_the_templates_with_one_bos(new_server, tmp_path):
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    # Otherwise transformers drops the space that Meta's encoding puts after BOS.
    spec = text_folders.sentencepiece_style_json().replace(
        '"normalized":true', '"normalized":false'
    )
    files = {"tokenizer.json": spec, "tokenizer_config.json": config}
    server = new_server().start(text_folders.write_folder(tmp_path, files))
    oracle = PreTrainedTokenizerFast.from_pretrained(tmp_path)
    ids = server.job_for("/v1/chat/completions").prompt
    assert ids == oracle.apply_chat_template(MESSAGES, return_dict=False)
    assert ids.count(oracle.bos_token_id) == 1
