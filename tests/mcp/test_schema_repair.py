"""Compares the gate's check of loose schemas with Python's validator, on seeded random schemas.

Each schema is written twice. The oracle gets a valid one, and the gate gets one in which some keywords are
broken. The daemon's helper process is driven directly, because a session for each schema would be slow.
"""

import json
import random
import subprocess

import pytest
from jsonschema import Draft202012Validator

from harness import SANDBOXD

NAMES = ["a", "b", "c"]
# Each keyword has its valid form and a broken one.
LEAVES = [
    ("type", "string", "str"),
    ("type", "object", "dict"),
    ("type", ["integer", "array"], ["int", "array"]),
    ("pattern", "^a", "*a"),
    ("minimum", 1, "1"),
    ("required", ["a"], "a"),
    ("enum", [0, "a", {}], None),
    ("maxItems", 1, -1),
]
SINGLE = "not if then else items contains additionalProperties unevaluatedProperties unevaluatedItems".split()
LISTS = ["allOf", "anyOf", "oneOf", "prefixItems"]


def schema_pair(rng, breakage, depth, may_refer=True):
    valid, loose = {}, {}
    for _ in range(rng.randint(1, 3)):
        kind, is_broken = rng.randrange(7) if depth else 0, rng.random() < breakage
        count = 1 if kind in (1, 2) else 2
        children = [schema_pair(rng, breakage, depth - 1, may_refer) for _ in range(count if kind else 0)]
        if kind in (1, 2):
            keyword, forms = rng.choice(SINGLE), children[0]
        elif kind == 3:
            keyword, forms = rng.choice(LISTS), [list(side) for side in zip(*children, strict=True)]
        elif kind == 4:
            keyword, names = rng.choice(["properties", "dependentSchemas"]), rng.sample(NAMES, 2)
            forms = [dict(zip(names, side, strict=True)) for side in zip(*children, strict=True)]
        elif kind == 5:
            keyword = "patternProperties"
            forms = {"^a": children[0][0]}, {"*a" if is_broken else "^a": children[0][1]}
        elif kind == 6 and may_refer:
            keyword, forms = "$ref", ("#/$defs/shared", "#/missing" if is_broken else "#/$defs/shared")
        else:
            keyword, good, bad = rng.choice(LEAVES)
            forms = good, bad if is_broken else good
        valid[keyword], loose[keyword] = forms
    if "contains" in valid:
        valid["maxContains"] = loose["maxContains"] = 1
    return valid, loose


def value(rng, depth=2):
    kind = rng.randrange(3) if depth else 0
    if kind == 1:
        return [value(rng, depth - 1) for _ in range(rng.randrange(3))]
    if kind == 2:
        return {name: value(rng, depth - 1) for name in rng.sample(NAMES, rng.randrange(3))}
    return rng.choice([0, 2, "a", "b", None])


def check(cases):
    """Returns the helper's report on each case, which begins with a schema and the arguments."""
    lines = "".join(f"{json.dumps(schema)}\n{json.dumps(arguments)}\n" for schema, arguments, _ in cases)
    reports = subprocess.check_output([SANDBOXD, "check-arguments"], input=lines, text=True)
    return [json.loads(report) for report in reports.splitlines()]


def test_a_schema_with_lone_surrogates_is_enforced():
    schema = {
        "description": "cut \ud83d",
        "properties": {
            "a": {"enum": ["\U0001f600", "\\ud83d", "\ude00\ud83d"]},
            "b": {"type": "string", "pattern": "^[\ud800-\udbff][\udc00-\udfff]$"},
        },
    }
    passing, failing = [{"a": "\U0001f600"}, {"a": "\\ud83d"}, {"b": "\U0001f600"}], [{"a": "x"}, {"b": 1}]
    cases = [(schema, arguments, arguments in passing) for arguments in passing + failing]
    reports = check(cases)
    assert [report["problem"] is None for report in reports] == [case[2] for case in cases], reports
    assert reports[0]["skipped"] == ["#/properties/b/pattern cannot be understood"]


@pytest.mark.parametrize("breakage", [0, 0.3])
def test_valid_arguments_always_pass_and_an_unbroken_schema_is_enforced_exactly(breakage):
    rng, cases = random.Random(1), []
    for _ in range(400):
        sides = zip(
            schema_pair(rng, breakage, 3), schema_pair(rng, breakage, 1, may_refer=False), strict=True
        )
        valid, loose = (
            {"properties": {"x": schema}, "$defs": {"shared": shared}} for schema, shared in sides
        )
        # An unknown dialect makes the gate translate even a schema that has nothing broken.
        loose["$schema"] = "https://example.com/dialect"
        for arguments in ({"x": value(rng)} for _ in range(8)):
            cases.append((loose, arguments, Draft202012Validator(valid).is_valid(arguments)))
    refused = 0
    for (schema, arguments, is_valid), report in zip(cases, check(cases), strict=True):
        refused += report["problem"] is not None
        if is_valid or not breakage:
            assert (report["problem"] is None) == is_valid, json.dumps([schema, arguments, report])
    assert refused > len(cases) / 10
