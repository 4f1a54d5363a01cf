"""Pairs tool results with their calls. APIs do that by id, and most chat templates by position."""

from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import groupby

from llama_serve.text.chat.messages import Message, ToolCall, join

NO_RESULT = "[no result]"


@dataclass
class _Answer:
    """The place of one call's result."""

    tool_call_id: str  # as the client gave it
    name: str
    unique_id: str  # as the template gets it
    results: list[Message] = field(default_factory=list)

    def as_message(self) -> Message:
        result = join(self.results or [Message("tool", NO_RESULT)])
        return replace(result, tool_call_id=self.unique_id)


def order_results(messages: Iterable[Message]) -> list[Message]:
    """Put each tool result after its call's turn, in the order of the calls."""
    ordered: list[Message | list[_Answer]] = []
    answers: list[_Answer] = []  # to the latest calls
    overdue: dict[str, _Answer] = {}  # to earlier calls, by id
    for is_assistant, run in groupby(messages, lambda message: message.role == "assistant"):
        group = list(run)
        if is_assistant:
            overdue |= {a.tool_call_id: a for a in answers if a.tool_call_id and not a.results}
            if not group[-1].tool_calls:  # To move a result up could leave this text as a prefill.
                overdue.clear()
            group, answers = _number_calls(group, len(ordered))
            for answer in answers:
                overdue.pop(answer.tool_call_id, None)
            ordered += [*group, answers]
        else:
            results = [message for message in group if message.role == "tool"]
            strays = set(map(id, _pair(results, answers, overdue)))
            ordered += [each for each in group if each.role != "tool" or id(each) in strays]
    return [
        message
        for item in ordered
        for message in ([item] if isinstance(item, Message) else _as_results(item))
    ]


def _number_calls(messages: list[Message], place: int) -> tuple[list[Message], list[_Answer]]:
    """Give each call an id that is its own within these messages, and a place for its result."""
    answers: dict[str, _Answer] = {}

    def number(call: ToolCall) -> ToolCall:
        is_unique = call.id and call.id not in answers
        # Mistral's templates insist on nine letters or digits.
        unique_id = call.id if is_unique else f"c{place:05}{len(answers):03}"
        answers[unique_id] = _Answer(call.id, call.name, unique_id)
        return replace(call, id=unique_id)

    numbered = [replace(each, tool_calls=tuple(map(number, each.tool_calls))) for each in messages]
    return numbered, list(answers.values())


def _pair(
    results: list[Message], answers: list[_Answer], overdue: dict[str, _Answer]
) -> list[Message]:
    """Pair by id, else by the tool's name, else in order. Returns the results that are left."""
    results = _pair_by(results, answers, "tool_call_id", "name")
    results = _pair_by(results, answers, "tool_call_id")
    late = [overdue.pop(each.tool_call_id) for each in results if each.tool_call_id in overdue]
    results = _pair_by(results, late, "tool_call_id")
    results = _pair_by(results, answers, "name")
    unanswered = [answer for answer in answers if not answer.results]
    for answer, result in zip(unanswered, results, strict=False):
        answer.results.append(result)
    return results[len(unanswered) :]


def _pair_by(results: list[Message], answers: list[_Answer], *fields: str) -> list[Message]:
    """Calls that are alike in `fields` are answered in order, and the last takes any surplus."""

    def key(item: Message | _Answer) -> tuple[str, ...]:
        return tuple(getattr(item, name) for name in fields)

    last = {key(answer): answer for answer in answers if all(key(answer))}
    unanswered: defaultdict[tuple[str, ...], deque[_Answer]] = defaultdict(deque)
    for answer in answers:
        if not answer.results:
            unanswered[key(answer)].append(answer)
    for result in results:
        if key(result) in last:
            queue = unanswered[key(result)]
            (queue.popleft() if queue else last[key(result)]).results.append(result)
    return [result for result in results if key(result) not in last]


def _as_results(answers: list[_Answer]) -> list[Message]:
    """A missing result gets a placeholder only where a later one would slip into its place."""
    while answers and not answers[-1].results:
        answers.pop()
    return [answer.as_message() for answer in answers]
