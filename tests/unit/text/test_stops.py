"""Stop strings. tests/fuzz/test_replies.py tries them on any pieces."""

from llama_serve.text.tokenizers.stops import StopMatcher


def test_half_a_stop_string_is_held_back_until_it_is_settled():
    matcher = StopMatcher(["own fox", ""])
    shown = [matcher.add(piece) for piece in ["br", "own", " f", "ig", " own"]]
    assert shown == ["br", "", "", "own fig", " "]
    assert (matcher.found, matcher.flush()) == (None, "own")
