"""Compiled templates against Jinja's own sandbox, and their limits."""

import os
from copy import deepcopy
from functools import partial
from itertools import count
from random import Random

import pytest

from router.prompts.cache import Cache
from router.prompts.conversation import Style
from router.prompts.pace import TooHeavyError, UnfinishedError
from router.prompts.templates import guard, reuse
from router.prompts.templates.compiler import compile_template
from router.prompts.templates.sandbox import Sandbox
from router.prompts.templates.survey import is_tame, loops_over_content
from router.prompts.templates.template import joined
from tests.support.prompts import CHAT, OWN_TEMPLATES, babble, turns

DATA = {
    "xs": [{"a": 1, "items": "i"}, {"a": "<b>"}, {"b": None}],
    "s": " <t> ",
    "d": {"k": [1, 2]},
    "n": None,
}


def outcome(render):
    try:
        return render()
    except TooHeavyError:
        raise
    except Exception:
        return "error"


def assert_same(source, *variable_sets):
    assert is_tame(Sandbox().parse(source))
    ours, theirs = compile_template(source, Cache(1 << 20)), Sandbox().from_string(source)
    outcomes = []
    for variables in variable_sets:
        before = deepcopy(variables)
        outcomes.append(outcome(lambda v=variables: theirs.render(v)))
        for _ in range(2):
            assert outcome(lambda v=variables: joined(ours(v, False))) == outcomes[-1], source
        assert variables == before
    return outcomes


@pytest.mark.parametrize(
    "source",
    [
        "{% for x in xs %}{{ loop.index }}{{ loop.revindex0 }}{{ loop.previtem }}"
        "{{ loop.nextitem is defined }}"
        "{{ loop.last }}{{ loop.length }}{% else %}none{% endfor %}",
        "{% for x in xs %}{% for k, v in x.items() if loop.first %}{{ loop.index }}{{ k }}"
        "{% endfor %}{% endfor %}",
        "{% for x in xs %}{% for y in range(loop.index) %}{{ loop.last }}{% endfor %}"
        "{{ loop.last }}{% endfor %}",
        "{% for x in xs %}{% for y in [] %}{% else %}{{ loop.index }}{% endfor %}{% endfor %}",
        "{% for x in xs %}{% set outer = loop %}{% for y in s %}{{ outer.index }}{% endfor %}{% endfor %}",
        "{% set g = xs|select %}{% for x in g %}{{ loop.index }}{% break %}{% endfor %}{{ g|list }}",
        "{% set v = 1 %}{% for x in xs %}{{ v }}{% set v = 2 %}{% continue %}{% endfor %}{{ v }}",
        "{% for x in nothing %}{{ loop.index }}{% else %}empty{% endfor %}",
        "{{ '<' + s|safe + '>' }}{{ '<' ~ s|safe ~ n }}{{ 1 + 2 }}{{ xs + [s] }}{{ true }}",
        "{{ xs[0]['items'] }}{{ xs[0].items is string }}{{ xs[2].a is undefined }}"
        "{{ s.upper() }}{{ d.get('z', 3) }}",
        "{{ d.__class__ }}{{ s['__class__'] }}{{ d.k.append is defined }}{{ d.pop is defined }}",
        "{% macro m(a, b=s, c=3) %}{{ a }}{{ b + '!' }}{{ c }}{% endmacro %}{{ m(1) }}{{ m(1, c=2) }}"
        "{{ m(c=1, a=2) }}{{ m() }}{{ m(*[1, 'x']) }}",
        "{% macro m(a) %}{{ varargs }}{{ m(a - 1) if a }}{% endmacro %}{{ m(2, 3) }}",
        "{% set ns = namespace(d, z=1) %}{% set ns.z = ns.z * 3 % 2 %}{{ ns.z }}{{ ns['k'] }}"
        "{{ ns.q is defined }}",
        "{% set t | trim %} {{ s }} {% endset %}[{{ t }}]{% generation %}{{ s }}{% endgeneration %}",
        "{{ d|tojson }}{{ d|tojson(indent=2) }}{{ true|tojson }}{{ 1|tojson }}{{ (s * 200)|trim|length }}",
        "{{ xs|map(attribute='a')|select|join('-') }}{{ s|replace('t', 1) }}{{ '-'.join(d) }}"
        "{{ s.replace(' ', '') }}",
        "{{ d is mapping }}{{ s is mapping }}{{ n is none }}{{ {'a': s}.a }}{{ (s, 1)[0] }}",
    ],
)
def test_a_compiled_template_means_the_same(source):
    assert assert_same(source, DATA) != ["error"]


@pytest.mark.parametrize(
    "source", ["{{ s + 1 }}", "{{ nothing.a }}", "{% set d.k = 1 %}", "{{ n.get('a') }}", "{{ s + nothing }}"]
)
def test_and_fails_the_same(source):
    assert assert_same(source, DATA) == ["error"]


ATOMS = [
    *(
        "x.a",
        "x.b",
        "v",
        "w",
        "s",
        "n",
        "ns.k",
        "ns.flag",
        "loop.index0",
        "loop.last",
        "loop.length",
        "1",
        "'t'",
    ),
    *(
        "loop.previtem",
        "loop.nextitem.a",
        "xs|length",
        "xs[0].a",
        "m(x)",
        "m(v)",
        "g|first",
        "ns",
        "s.upper()",
    ),
]
FORMS = ["{}", "{}", "({} == {})", "({} and {})", "({} or {})", "(not {})", "({} ~ {})", "({} if {} else {})"]


def random_block(random, depth, atoms=ATOMS):
    def expression():
        form = random.choice(FORMS)
        text = form.format(*random.choices(atoms, k=form.count("{}")))
        return text if "ns" not in text.replace("ns.", "") else "ns['k']"

    def statement():
        kind = random.randrange(7 if depth else 5)
        if kind < 3:
            return f"{{{{ {expression()} }}}};"
        if kind < 5:
            target = random.choice(["v", "v", "w", "w", "ns.k", "ns.flag"])
            return f"{{% set {target} = {expression()} %}}"
        first, second = (random_block(random, depth - 1, atoms) for _ in range(2))
        if kind == 5:
            return f"{{% if {expression()} %}}{first}{{% else %}}{second}{{% endif %}}"
        return f"{{% for {random.choice('xv')} in xs[:2] %}}{first}{{% endfor %}}"

    return "".join(statement() for _ in range(random.randint(1, 3)))


def test_reusing_a_pass_never_changes_the_text(monkeypatch):
    monkeypatch.setattr(reuse, "_FEWEST_NODES", 0)
    random, items, reused = Random(8), [{"a": a, "b": b} for a in (0, 1, "t") for b in (None, True)], 0
    in_macro = [atom for atom in ATOMS if not atom.startswith(("loop", "m(", "x."))] + ["p"] * 9
    for _ in range(int(os.environ.get("KVROUTE_TEST_ROUNDS", 40))):
        source = (
            "{% set ns = namespace(k=n) %}{% set w = s %}{% set g = xs|select %}"
            f"{{% macro m(p) %}}{random_block(random, 1, in_macro)}{{% endmacro %}}"
            f"{{% for x in xs %}}{random_block(random, 2)}{{% endfor %}}{{{{ ns.k }}}}{{{{ g|list }}}}"
        )
        memo = Cache(1 << 20)
        ours, theirs = compile_template(source, memo), Sandbox().from_string(source)
        for _ in range(12):
            variables = {"xs": random.choices(items, k=random.randint(1, 4)), "s": random.choice("tu")}
            variables |= {"n": random.choice([1, True, None]), "v": random.choice([0, False])}
            expected = outcome(partial(theirs.render, variables))
            assert outcome(lambda v=variables, r=ours: joined(r(v, False))) == expected, source
        reused += any(entry.used for entry in memo._entries.values())
    assert reused > 5


def test_a_render_that_runs_out_of_time_gets_further_with_each_try(monkeypatch):
    ticks = count()
    monkeypatch.setattr(guard, "_UNWATCHED_SECS", -1)
    monkeypatch.setattr(guard, "monotonic", lambda: 0)  # so every check reads the CPU clock
    monkeypatch.setattr(guard, "thread_time", lambda: next(ticks) * 1e-4)
    render = compile_template(OWN_TEMPLATES["agent"], Cache(1 << 20))
    variables = {"messages": [{"role": "user", "content": "hi"} for _ in range(12)]}
    tries = 1
    while True:
        try:
            text = joined(render(variables, True))
            break
        except UnfinishedError:
            tries += 1
    assert tries > 1
    assert text == Sandbox().from_string(OWN_TEMPLATES["agent"]).render(variables)


def conversations(source):
    random, style = Random(3), Style(loops_over_content(Sandbox().parse(source)))
    for body in turns(CHAT, lambda: babble(random, random.choice([3, 300]))):
        messages = [style.message(message) for message in body["messages"]]
        for tools in (None, [style.tool(tool["function"]) for tool in body["tools"]]):
            special = {"bos_token": "<s>", "eos_token": "</s>", "documents": None}
            yield {"messages": messages, "tools": tools, "add_generation_prompt": True, **special}


def test_public_templates_are_tame_and_mean_the_same(shared_data):
    for source in [
        *OWN_TEMPLATES.values(),
        *(file.read_text() for file in shared_data.glob("templates/*.jinja")),
    ]:
        assert set(assert_same(source, *conversations(source))) != {"error"}


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% macro m(n) %}{{ m(n - 1) ~ m(n - 1) if n }}{% endmacro %}{{ m(40) }}",
        "{{ s * 1000000000 }}",
        "{{ '%999999999d' % 1 }}",
        "{% set t = s * 9999 %}{{ t.replace('t', t) }}",
        "{% set t = s * 9999 %}{{ t|join(t) }}",
        "{{ d|tojson(indent=999999999) }}",
        "{% set s = s + s %}" * 40,
        "{% set d = [d, d] %}" * 40,
    ],
)
def test_a_greedy_template_is_stopped_on_the_loop(source):
    with pytest.raises(TooHeavyError):
        compile_template(source, Cache(1 << 20))(DATA, True)


@pytest.mark.parametrize(
    "source",
    [
        "{{ s.center(999999999) }}",
        "{{ s|center(999999999) }}",
        "{{ xs|map('center', 999999999)|list }}",
        "{{ 9 ** 999999999 }}",
        "{% set f = s.center %}{{ f(999999999) }}",
        "{% set d.k %}x{% endset %}",
        "{{ lipsum(999999999) }}",
        "{% include 'x' %}",
    ],
)
def test_what_cannot_be_checked_never_runs_on_the_loop(source):
    assert not is_tame(Sandbox().parse(source))


@pytest.mark.parametrize(
    ("source", "parts"),
    [
        ("{% for m in messages %}{{ m.content }}{% endfor %}", False),
        (
            "{% set rest = messages[1:] %}{% for m in rest %}{% for p in m['content']|list %}"
            "{% endfor %}{% endfor %}",
            True,
        ),
        (
            "{% set n = namespace(l=messages) %}{% for m in n.l %}{% for p in m.content %}"
            "{% endfor %}{% endfor %}",
            True,
        ),
        ("{% for p in content %}{% endfor %}", True),
        ("{% macro f(content) %}{% for p in content %}{% endfor %}{% endmacro %}{{ f(tools) }}", False),
        (OWN_TEMPLATES["agent"], True),
    ],
)
def test_content_format(source, parts):
    assert loops_over_content(Sandbox().parse(source)) == parts
