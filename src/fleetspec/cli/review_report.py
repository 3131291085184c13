"""Formats a review as text for a terminal, or as Markdown for a pull request."""

import re
from collections import defaultdict
from collections.abc import Iterator

from fleetspec.contract.wording import counted, one_line
from fleetspec.review.changes import Change, Kind
from fleetspec.review.comparison import Review
from fleetspec.review.environments import Comparison
from fleetspec.spec.model.quantities import format_duration
from fleetspec.spec.problems import abridged

# A pull request comment holds about 65,000 characters.
MAX_SECTION_LENGTH = 5000
_MAX_NAMES = 8
# A plain code span, which is kept, or a character that Markdown would act on.
_MARKUP = re.compile(r"(?<!`)(`[\w :.-]+`)(?!`)|[\\`*\[\]<&|~#!$]|(?<![^\W_])_|_(?![^\W_])")
_TITLES: dict[Kind, str] = {
    "refused": "Refused",
    "destroyed": "Destroyed",
    "restarted": "Restarted, after a checkpoint",
    "renamed": "Renamed",
    "moved": "Moved, with their state",
    "added": "Added",
    "updated": "Updated, with no restart",
    "host_added": "Hosts added",
    "host_removed": "Hosts removed",
    "host_updated": "Hosts updated",
}


def as_text(review: Review) -> str:
    lines = [_summary(review)]
    for title, entries in _sections(review):
        lines += ["", f"{title}:", *(f"  {one_line(entry)}" for entry in entries)]
    return "\n".join(lines)


def as_markdown(review: Review) -> str:
    lines = [f"### {_escape(_summary(review))}"]
    for title, entries in _sections(review):
        lines += ["", f"**{title}**", ""]
        room = MAX_SECTION_LENGTH
        for index, entry in enumerate(entries):
            line = f"- {_escape(entry)}"
            if (room := room - len(line)) < 0:
                lines.append(f"- and {len(entries) - index} more; `fleetspec diff` lists them all")
                break
            lines.append(line)
    return "\n".join(lines)


def of_environments(comparison: Comparison, *, markdown: bool) -> str:
    theirs, ours = comparison.against, comparison.fleet
    lines = []
    for each in comparison.differences:
        if each.against is None or each.fleet is None:
            lines.append(f"{each.key}: only in {ours if each.fleet else theirs}")
        else:
            lines.append(f"{each.key}: {each.against} in {theirs}, {each.fleet} in {ours}")
    title = f"{ours} and {theirs}: {counted(len(lines), 'difference')}"
    if markdown:
        return "\n".join([f"### {_escape(title)}", "", *(f"- {_escape(line)}" for line in lines)])
    return "\n".join([title, *(f"  {one_line(line)}" for line in lines)])


def _summary(review: Review) -> str:
    if not (review.changes or review.settings or review.waves or review.findings):
        return f"{review.fleet}: no changes"
    hosts = sum(len(wave.hosts) for wave in review.waves)
    parts = [f"{counted(hosts, 'host')} to change in {counted(len(review.waves), 'wave')}"]
    for kind in ("added", "moved", "restarted", "destroyed"):
        if total := sum(len(change.instances) for change in review.changes if change.kind == kind):
            parts.append(f"{counted(total, 'instance')} {kind}")
    for level, noun in (("fail", "failure"), ("warn", "warning")):
        if total := sum(finding.level == level for finding in review.findings):
            parts.append(counted(total, noun))
    return f"{review.fleet}: {', '.join(parts)}"


def _sections(review: Review) -> list[tuple[str, list[str]]]:
    findings = [
        f"{f.level.upper()} {f.rule}: {f.subject}: {f.detail}. {f.message}".strip()
        for f in review.findings
    ]
    sections = [("Review", findings)]
    for kind, title in _TITLES.items():
        sections.append((title, list(_entries([c for c in review.changes if c.kind == kind]))))
    waves = [
        f"wave {wave.number} ({wave.group}): {', '.join(wave.hosts)}"
        + (f", then soak {format_duration(wave.soak)}" if wave.soak else "")
        for wave in review.waves
    ]
    sections.append(("Files in images", review.files))
    sections += [("Other settings", review.settings), ("Waves", waves), ("Notes", review.notes)]
    return [(title, entries) for title, entries in sections if entries]


def _entries(changes: list[Change]) -> Iterator[str]:
    """Yield one entry for each agent and cause, merging the hosts."""
    alike = defaultdict(list)
    for change in changes:
        alike[change.agent, change.reasons].append(change)
    for (agent, reasons), group in sorted(alike.items()):
        instances = sorted(
            (name for change in group for name in change.instances), key=lambda n: (len(n), n)
        )
        subject = abridged([change.host for change in group], _MAX_NAMES)
        if agent:
            subject = f"{abridged(instances, _MAX_NAMES) or f'{agent} (per user)'} on {subject}"
        yield f"{subject}: {', '.join(reasons)}" if reasons else subject


def _escape(text: str) -> str:
    escaped = _MARKUP.sub(lambda found: found[1] or f"\\{found[0]}", one_line(text))
    # A backslash does not stop a mention; a character of no width does.
    return escaped.replace("@", "@&#8203;")
