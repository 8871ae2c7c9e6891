#!/usr/bin/env python3
"""Checks README.md and docs/: the C++ samples compile, the links lead somewhere, and the reference is complete."""

from __future__ import annotations

import argparse
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# The compilers run in src/, whose torshq.hpp has the declarations alone. In the root they would find the single header.
FLAGS = ["-std=c++17", "-fsyntax-only", "-I.", "-I../tests/docs", "-x", "c++", "-"]
WARNINGS = ["-Wall", "-Wextra", "-Wpedantic", "-Wconversion", "-Werror"]
# A fragment shows a result without using it.
FRAGMENT_WARNINGS = [*WARNINGS, "-Wno-unused-variable", "-Wno-unused-but-set-variable"]

FENCE = re.compile(r"^( *)```(\w*)[^\n]*\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
FUNCTION = re.compile(r"^(?!(?:for|while|if|else|switch|try)\b)\w[\w:<>,&* ]*[ &*]\w+\(.*\)[\w ]*\{", re.MULTILINE)
INCLUDE = re.compile(r"^#include .*$", re.MULTILINE)
CODE_SPAN = re.compile(r"`([^`]+)`")
ITERATOR_TRAITS = {"iterator_category", "value_type", "difference_type", "pointer", "reference"}

Node = dict[str, Any]
Name = tuple[str, str]  # the class or enumeration, which is empty at namespace scope, and the name in it


@dataclass
class Sample:
    page: Path
    line: int
    code: str

    def located(self, code: str) -> str:
        return f'#line {self.line} "{self.page}"\n{code}'


def samples_of(page: Path) -> Iterator[Sample]:
    text = page.read_text(encoding="utf-8")
    for fence in FENCE.finditer(text):
        if fence[2] in ("cpp", "c++"):
            yield Sample(page, text.count("\n", 0, fence.start(3)) + 1, fence[3])


def compile_errors(unit: str, warnings: list[str]) -> Iterator[str]:
    command = [os.environ.get("CXX", "c++"), *FLAGS, *warnings]
    result = subprocess.run(command, input=unit, cwd="src", capture_output=True, text=True, check=False)
    if result.returncode != 0:
        yield f"a sample does not compile:\n{result.stderr}"


def check_samples(samples: list[Sample]) -> Iterator[str]:
    """A sample that includes torshq.hpp is a whole file. The others share one unit, and sample_context.hpp."""
    head, fragments = ['#include "sample_context.hpp"'], []
    for number, sample in enumerate(samples):
        if any("torshq.hpp" in line for line in INCLUDE.findall(sample.code)):
            yield from compile_errors(sample.located(sample.code), [*WARNINGS, "-Wshadow"])
            continue
        head += INCLUDE.findall(sample.code)
        opening = f"namespace sample{number} {{" if FUNCTION.search(sample.code) else f"void sample{number}() {{"
        fragments.append(f"{opening}\n{sample.located(INCLUDE.sub('', sample.code))}}}")
    yield from compile_errors("\n".join([*head, *fragments, ""]), FRAGMENT_WARNINGS)


def prose_of(page: Path) -> str:
    return FENCE.sub(lambda fence: "\n" * fence[0].count("\n"), page.read_text(encoding="utf-8"))


def anchors_of(page: Path) -> set[str]:
    """As GitHub makes them from the headings."""
    anchors: set[str] = set()
    for heading in re.findall(r"^#+ (.*)$", prose_of(page), re.MULTILINE):
        stem = re.sub(r"[^\w\- ]", "", re.sub(r"\]\(.*?\)", "", heading).lower()).replace(" ", "-")
        anchor, repeats = stem, 0
        while anchor in anchors:
            repeats += 1
            anchor = f"{stem}-{repeats}"
        anchors.add(anchor)
    return anchors


def check_links(page: Path) -> Iterator[str]:
    for number, line in enumerate(prose_of(page).splitlines(), 1):
        for link in re.findall(r"\]\(([^)\s]+)", CODE_SPAN.sub("", line)):
            if re.match(r"\w+:", link):
                continue
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists():
                yield f"{page}:{number}: the link {link} leads to no file"
            elif anchor and target.suffix == ".md" and anchor not in anchors_of(target):
                yield f"{page}:{number}: the link {link} leads to no heading"


def library_namespaces() -> Iterator[Node]:
    command = ["clang++", *FLAGS, "-Xclang", "-ast-dump=json", "-Xclang", "-ast-dump-filter=torshq"]
    dump = subprocess.check_output(command, input='#include "torshq.hpp"', cwd="src", text=True)
    for start in re.finditer(r"^\{", dump, re.MULTILINE):
        node, _ = json.JSONDecoder().raw_decode(dump, start.start())
        if node["kind"] == "NamespaceDecl":
            yield node


class PublicNames:
    """What a program may name: not detail, not private, and neither constructors, operators nor overrides."""

    def __init__(self) -> None:
        self.names: set[Name] = set()
        self.of_hidden_bases: dict[str, set[str]] = {}
        for namespace in library_namespaces():
            self.visit_namespace(namespace, hidden=False)

    def visit_namespace(self, namespace: Node, hidden: bool) -> None:
        for node in namespace.get("inner", []):
            if node["kind"] == "NamespaceDecl":
                self.visit_namespace(node, hidden or node.get("name") == "detail")
            elif hidden and node["kind"] == "CXXRecordDecl":
                members = {member["name"] for member in self.members(node, {"public"})}
                self.of_hidden_bases[node["name"]] = members | self.inherited(node)
            elif not hidden and "parentDeclContextId" not in node and self.is_named(node):
                self.visit(node, "")

    def visit(self, node: Node, owner: str) -> None:
        self.names.add((owner, node["name"]))
        if node["kind"] in ("CXXRecordDecl", "EnumDecl"):
            self.names |= {(node["name"], name) for name in self.inherited(node)}
            for member in self.members(node, {"public", "protected"}):
                self.visit(member, node["name"])

    def inherited(self, record: Node) -> set[str]:
        bases = [base["type"]["qualType"].split("::")[-1] for base in record.get("bases", [])]
        return {name for base in bases for name in self.of_hidden_bases.get(base, ())}

    def members(self, record: Node, wanted: set[str]) -> Iterator[Node]:
        access = "private" if record.get("tagUsed") == "class" else "public"
        for node in record.get("inner", []):
            if node["kind"] == "AccessSpecDecl":
                access = node["access"]
            elif access in wanted and self.is_named(node) and node["name"].lstrip("~") != record["name"]:
                yield node

    @staticmethod
    def is_named(node: Node) -> bool:
        name = node.get("name", "")
        overrides = any(part.get("kind") == "OverrideAttr" for part in node.get("inner", []))
        special = re.match(r"operator\b", name) or name in ITERATOR_TRAITS or "::" in name
        return bool(name) and not (node.get("isImplicit") or overrides or special)


def check_reference(page: Path) -> Iterator[str]:
    """Each name is in code on some line, a member with its class. A row's first cell names nothing that is gone."""
    macros = re.findall(r"\bTORSHQ_\w+", Path("src/torshq.hpp").read_text(encoding="utf-8"))
    names = PublicNames().names | {("", macro) for macro in macros}
    lines = prose_of(page).splitlines()
    mentions = [{"", *re.findall(r"\w+", " ".join(CODE_SPAN.findall(line)))} for line in lines]
    for owner, name in sorted(names):
        if not any({owner, name} <= words for words in mentions):
            yield f"{page}: it lacks {owner}{'::' if owner else ''}{name}"
    known = {name for _, name in names}
    for number, line in enumerate(lines, 1):
        for span in CODE_SPAN.findall(line.split("|")[1]) if line.startswith("|") else []:
            for word in re.findall(r"\w+", re.split(r"[(<{]", span)[0]):
                if word not in known and word != "operator":
                    yield f"{page}:{number}: {word} is not a public name"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", nargs="?", default=Path(__file__).resolve().parents[2], help="the project's root")
    os.chdir(parser.parse_args().root)
    pages = [Path("README.md"), *sorted(Path("docs").rglob("*.md"))]
    samples = [sample for page in pages for sample in samples_of(page)]
    problems = [problem for page in pages for problem in check_links(page)]
    problems += [*check_reference(Path("docs/reference.md")), *check_samples(samples)]
    for problem in problems:
        print(problem, file=sys.stderr)
    print(f"pages: {len(pages)}, samples: {len(samples)}, problems: {len(problems)}")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
