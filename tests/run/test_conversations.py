from dataclasses import dataclass

from support.servers import STREAM_END, STREAM_HEAD, chunk, event, json_response
from support.worker import work

from tokenrig.workload.conversation import Call, Message, ReplyTo, Source

THOUGHT = b'data: {"choices":[{"index":0,"delta":{"reasoning_content":"hm"}}]}\n\n'


@dataclass
class Graph(Source):
    """Each call is (text, the calls that it follows, its pause), and carries their replies."""

    calls: list

    @property
    def most_calls(self):
        return len(self.calls)

    def conversation(self, stage, index):
        return [
            Call((*map(ReplyTo, after), Message("user", (f"{text}{index}",))), None, 4, after, pause)
            for text, after, pause in self.calls
        ]


def parrot(call):
    if call.prompt.startswith("fail"):
        call.send(json_response({"error": "no"}, 400))
    else:
        call.send(STREAM_HEAD + chunk(THOUGHT + event("re: ") + event(call.prompt)) + STREAM_END)


def test_later_calls_carry_live_replies_and_pauses_hold_the_slot(scripted):
    server = scripted(parrot)
    source = Graph([("a", (), 0), ("b", (0,), 0.1), ("c", (0, 1), 0.1)])
    records = work(server.url, source, {"concurrency": 1, "requests": 5})
    assert [call.prompt for call in server.calls] == ["a0", "b0", "c0", "a1", "b1"]
    assert server.calls[2].body["messages"] == [
        {"role": "assistant", "content": "re: a0"},
        {"role": "assistant", "content": "re: b0"},
        {"role": "user", "content": "c0"},
    ]
    assert [record.status for record in records] == ["succeeded"] * 5
    assert records[1].start_ns >= records[1].due_ns == records[0].end_ns + 100_000_000


def test_a_failed_call_leaves_only_its_dependents_unsent(scripted):
    source = Graph(
        [("a", (), 0), ("fail", (0,), 0), ("c", (0,), 0.05), ("d", (1, 2), 0), ("e", (3,), 0), ("f", (2,), 0)]
    )
    records = work(scripted(parrot).url, source, {"concurrency": 1, "requests": 12})
    ok, lost = ("succeeded", None), ("unsent", "dependency")
    assert [(record.status, record.kind) for record in records] == [ok, ("failed", "http_400"), ok, lost, lost, ok] * 2


def test_a_pause_past_the_deadline_starts_nothing_more(scripted):
    source = Graph([("a", (), 0), ("b", (0,), 600), ("c", (1,), 0)])
    records = work(scripted(parrot).url, source, {"concurrency": 1, "duration": 0.5})
    assert [(record.status, record.kind) for record in records] == [("succeeded", None), *[("unsent", "deadline")] * 2]
