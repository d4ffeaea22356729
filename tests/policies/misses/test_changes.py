from random import Random

import pytest

from policies.misses.advice import CHANGES
from policies.misses.changes import find_change
from tests.support.misses import Writer, asking, message

REST = " " + Writer().text(60)
A, B = Writer(1).text(30), Writer(2).text(30)


@pytest.mark.parametrize(
    ("old", "new", "kind"),
    [
        ("Now: 2027-01-02T10:00:01.123456Z", "Now: 2027-01-02T10:00:01.923456Z", "timestamp"),
        ("Today is Friday, 1 May.", "Today is Saturday, 2 May.", "timestamp"),
        ("Date: January 9, 2027", "Date: January 10, 2027", "timestamp"),
        ("Date: 01/02/2027", "Date: 01/03/2027", "timestamp"),
        ("t=1798884914.25", "t=1798884919.5", "timestamp"),
        ("id 0b9f1c2e-77aa-4c1d-9e2f-0a1b2c3d4e5f", "id f3a81c2e-17aa-4c1d-9e2f-0a1b2c3d4e5f", "id"),
        ("session req_8fK2mQ", "session req_Zp01xY", "id"),
        ("You have 12 credits.", "You have 11 credits.", "number"),
        ("Rules:\r\n- one", "Rules:\n- one", "whitespace"),
        ("Be  brief.", "Be brief.", "whitespace"),
        ('User {"age": 3, "name": "Jo"}', 'User {"name": "Jo", "age": 3}', "reordered_keys"),
        (f"Document 1: {A}\nDocument 2: {B}", f"Document 2: {B}\nDocument 1: {A}", "reordered_documents"),
        (f"[1] {A}\n[2] {B}", f"[1] {B}\n[2] {A}", "reordered_documents"),
        ("You help Maria.", "You help Chen.", "text"),
    ],
    ids=lambda value: value[:20],
)
def test_a_change_in_text(old, new, kind):
    change = find_change(asking(old + REST, "one"), asking(new + REST, "two"), 5)
    assert (change.kind, change.where) == (kind, "messages[0]")
    assert old[: change.offset] == new[: change.offset]
    assert old[change.offset] != new[change.offset]


def tool(name, *properties):
    schema = {"properties": {key: {"type": "string"} for key in properties}}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


TURNS = [message("system", A), message("user", "one"), message("assistant", "1"), message("user", "two")]
THOUGHT = [*TURNS[:2], message("assistant", "1", reasoning_content="hm"), message("tool", "2")]


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (
            {"tools": [tool("a"), tool("b"), tool("c")]},
            {"tools": [tool("a"), tool("c"), tool("b")]},
            "reordered_tools tools[1]",
        ),
        ({"tools": [tool("a"), tool("b")]}, {"tools": [tool("b")]}, "tools_changed tools[0]"),
        ({}, {"tools": [tool("a")]}, "tools_changed tools[0]"),
        ({"tools": [tool("a", "x", "y")]}, {"tools": [tool("a", "y", "x")]}, "reordered_keys tools[0]"),
        (
            {"documents": [{"text": A}, {"text": B}]},
            {"documents": [{"text": B}, {"text": A}]},
            "reordered_documents documents[0]",
        ),
        ({}, {"messages": [TURNS[0], *TURNS[3:]]}, "history_edited messages[1]"),
        ({}, {"chat_template_kwargs": {"enable_thinking": False}}, "template_switch chat_template_kwargs"),
        ({"system": "At 10:01"}, {"system": [{"type": "text", "text": "At 10:02"}]}, "timestamp system"),
        ({"messages": THOUGHT}, {"messages": [*TURNS[:3], THOUGHT[3]]}, "reasoning_removed messages[2]"),
        ({"messages": THOUGHT}, {"messages": [*THOUGHT, TURNS[3]]}, "dropped_reasoning template"),
        ({"messages": TURNS[:2]}, {}, "template template"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_change_in_structure(old, new, expected):
    change = find_change({"messages": TURNS} | old, {"messages": TURNS} | new, 60)
    assert f"{change.kind} {change.where}" == expected


def test_what_cannot_reach_the_prompt_is_passed_over():
    marked = [{"type": "text", "text": f"x-anthropic-billing-header: 2\n{A}", "cache_control": {"type": "x"}}]
    old = {"system": f"x-anthropic-billing-header: 1\n{A}", "messages": [message("user", "At 10:01")]}
    new = {"messages": [{"content": "At 10:02", "role": "user"}], "system": marked, "temperature": 1}
    assert find_change(old, new, 50)[:2] == ("timestamp", "messages[0]")


def test_tokens_that_part_long_before_the_bodies_blame_the_template():
    system = Writer().text(500)
    assert find_change(asking(system, "one"), asking(system, "two"), 10).where == "template"


def test_any_two_json_values_get_a_kind_with_advice():
    random = Random(1)
    keys = [
        "messages",
        "tools",
        "input",
        "system",
        "content",
        "role",
        "text",
        "type",
        "parameters",
        "thinking",
    ]

    def value(depth):
        kind = random.randrange(3 if depth else 1)
        if kind == 1:
            return [value(depth - 1) for _ in range(random.randrange(3))]
        if kind == 2:
            return {key: value(depth - 1) for key in random.sample(keys, 3)}
        return random.choice([None, 1, "", "user", "thinking", "\U0001f600", '"a": 1', " "])

    for _ in range(1000):
        key, one = random.choice(keys[:4]), value(3)
        assert find_change({key: one}, {key: random.choice([one, value(3)])}, 0).kind in CHANGES
