"""Stop strings, however the text is cut into pieces."""

from hypothesis import given
from hypothesis import strategies as st

from llama_serve.text.stops import StopMatcher


def test_half_a_stop_string_is_held_back_until_it_is_settled():
    matcher = StopMatcher(["own fox", ""])
    shown = [matcher.add(piece) for piece in ["br", "own", " f", "ig", " own"]]
    assert shown == ["br", "", "", "own fig", " "]
    assert (matcher.found, matcher.flush()) == (None, "own")


words = st.text("ab.", min_size=1, max_size=4)


@given(pieces=st.lists(words), stops=st.lists(words, max_size=3))
def test_the_text_equals_that_of_searching_everything_after_each_piece(pieces, stops):
    matcher, shown, whole = StopMatcher(stops), "", ""
    for piece in pieces:
        shown += matcher.add(piece)
        whole += piece
        if starts := [whole.index(stop) for stop in stops if stop in whole]:
            assert shown == whole[: min(starts)]
            assert whole.startswith(shown + matcher.found)
            return
        assert matcher.found is None
    assert shown + matcher.flush() == whole
