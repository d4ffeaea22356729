"""The answers of `kvroute explain`, as text for a terminal."""

from typing import Any

_NOT_TERMS = ("url", "rank", "cached_tokens", "cost")


def printable(text: object) -> str:
    """Prompts and names may hold escape sequences, which a terminal would obey."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def route(answer: dict[str, Any]) -> str:
    cause = f"; {answer['inexact_because']}" if answer.get("inexact_because") else ""
    length = (
        f"{answer['prompt_tokens']:,} tokens ({'exact' if answer['exact_tokens'] else 'estimated' + cause})"
    )
    head = printable(f"{length}, model {answer['model'] or 'unnamed'}, policy {answer['policy']}")
    if not answer["replicas"]:
        return f"{head}\nNo replica is available."
    terms = [name for name in answer["replicas"][0] if name not in _NOT_TERMS]
    chosen = _name(answer["choice"], answer["choice_rank"])
    rows = [["  replica", "cached", "cost", *terms]]
    for replica in sorted(answer["replicas"], key=lambda each: each["cost"]):
        name = _name(replica["url"], replica["rank"])
        costs = [f"{replica[term]:z.3f}" for term in ("cost", *terms)]
        rows.append([f"{'*' if name == chosen else ' '} {name}", f"{replica['cached_tokens']:,}", *costs])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:], strict=True)])
        for row in rows
    ]
    return "\n".join([head, f"It would go to {chosen}.", "", *table])


def pair(answer: dict[str, Any]) -> str:
    (first, second), shared, change = answer["prompt_tokens"], answer["shared_tokens"], answer["change"]
    how = "exact" if answer["exact_tokens"] else "estimated, at 4 bytes a token"
    lines = [f"The prompts have {first:,} and {second:,} tokens ({how})."]
    if change is None:
        relation = "are the same" if first == second else "agree until the shorter one ends"
        lines.append(f"They {relation}.")
    else:
        offset = "" if change["offset"] is None else f", character {change['offset']:,}"
        where = "the template" if change["where"] == "template" else change["where"]
        lines.append(f"They part after {shared:,} tokens, in {where}{offset}: {change['kind']}.")
        if "before" in change:
            lines += [f"  first:  {printable(change['before'])}", f"  second: {printable(change['after'])}"]
    reusable, lost = answer["reusable_tokens"], answer["lost_tokens"]
    lines.append(
        f"The second can reuse {reusable:,} tokens ({reusable / (second or 1):.0%}), "
        f"in blocks of {answer['block_size']:,}."
    )
    if lost:
        lines.append(f"Reuse lost: {lost:,} tokens ({lost / second:.0%}) that both have after that point.")
    return "\n".join([*lines, *([change["advice"]] if change else [])])


def _name(url: str, rank: int | None) -> str:
    return printable(url if rank is None else f"{url}@{rank}")
