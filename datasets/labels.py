"""The labels of a user's clips: from a manifest, from their names, or from their folders."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from skelbbc.core.errors import DataError, UsageError
from skelbbc.datasets.entries import CLIPS, TABLES, Entry
from skelbbc.datasets.formats.delimited import read_rows, trimmed, unescaped
from skelbbc.datasets.formats.text import decode, fault, numbers, quoted, words_of
from skelbbc.datasets.options import DataOptions

SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLITS |= dict.fromkeys(("val", "valid", "validation", "dev"), "val")
_COLUMNS = {
    "file": re.compile("(file|clip|recording|video)(name|path)?|path"),
    "label": re.compile("(label|class|action|activity|category)(name)?"),
    "subject": re.compile("(subject|actor|person|participant|patient)(id)?"),
    "split": re.compile("split|set|subset"),
    "start": re.compile("(start|begin)(frame)?"),
    "end": re.compile("(end|stop)(frame)?"),
    "start_s": re.compile("(start|begin)(time|(time)?(s|sec|seconds))"),
    "end_s": re.compile("(end|stop)(time|(time)?(s|sec|seconds))"),
}


@dataclass(frozen=True)
class Span:
    """A labelled part of a recording. Without a start or an end, it runs from the first frame or to the last."""

    label: str
    subject: str = ""
    split: str = ""
    start: float | None = None
    end: float | None = None  # not included
    seconds: bool = False


@dataclass
class Labels:
    spans: dict[Entry, list[Span]] = field(default_factory=dict)
    unlabelled: list[Entry] = field(default_factory=list)
    missing: list[tuple[Entry, DataError]] = field(default_factory=list)  # in the manifest, but not among the files
    why: str = ""  # the unlabelled ones are left out


def find_manifest(entries: Sequence[Entry], options: DataOptions) -> Entry | None:
    if options.manifest:
        return Entry.of(Path(options.manifest))
    found = [entry for entry in entries if entry.stem.lower() in ("manifest", "labels") and entry.suffix in TABLES]
    return min(found, key=lambda entry: (entry.name.count("/"), entry.stem.lower() != "manifest"), default=None)


def find_labels(where: object, entries: Sequence[Entry], options: DataOptions) -> Labels:
    manifest = find_manifest(entries, options) if options.manifest or not options.pattern else None
    others = {*map(str, options.files), str(manifest)}
    clips = [e for e in entries if e.suffix in CLIPS and str(e) not in others and e.stem.lower() != "manifest"]
    clips = [entry for entry in clips if entry.suffix != ".c3d"] or clips
    if not clips:
        raise DataError(f"{where}: found no clips. These files are read: {' '.join(sorted({*CLIPS} - {'.c3d'}))}.")
    if manifest:
        return _from_manifest(manifest, clips, options)
    labels = Labels(why="it does not match --pattern" if options.pattern else "it is in no class's folder")
    pattern = _compile(options.pattern) if options.pattern else None
    for entry, folders in zip(clips, _folders(clips), strict=True):
        split = SPLITS[folders.pop(0).lower()] if folders and folders[0].lower() in SPLITS else ""
        fields = _fields(pattern, entry) if pattern else {}
        if fields is not None and (label := fields.get("label") or next(iter(folders), "")):
            split = SPLITS.get((fields.get("split") or split).lower(), "")
            labels.spans[entry] = [Span(label, fields.get("subject") or "", split)]
        else:
            labels.unlabelled.append(entry)
    if not labels.spans and pattern:
        raise DataError(f"{where}: --pattern '{options.pattern}' gives no label for names such as {clips[0].name}.")
    return labels


def _folders(clips: Sequence[Entry]) -> list[list[str]]:
    """Each clip's folders, without those that merely wrap the whole set."""
    paths = [entry.name.split("/")[:-1] for entry in clips]
    while len({tuple(path[:1]) for path in paths}) == 1 and any(len(path) > 1 for path in paths):
        paths = [path[1:] for path in paths]
    return paths


def _compile(pattern: str) -> re.Pattern[str]:
    def translate(match: re.Match[str]) -> str:
        if match[1] in ("label", "subject", "split"):
            return f"(?P<{match[1]}>[^/]+?)"
        return "[^/]*?" if match[1] or match[0] in ("*", "{}") else re.escape(match[0])

    try:
        compiled = re.compile(pattern if "(?P<" in pattern else re.sub(r"\{(\w*)\}|.", translate, pattern), re.I)
    except re.error as error:
        raise UsageError(f"Cannot read --pattern '{pattern}' ({error}).") from None
    if not {"label", "subject", "split"} & set(compiled.groupindex):
        raise UsageError(f"--pattern '{pattern}' needs {{label}} or {{subject}}, as in '{{label}}_s{{subject}}_*'.")
    return compiled


def _tails(entry: Entry) -> list[str]:
    """The ways to name a file: with fewer and fewer of its folders, each without and with its extension."""
    parts = entry.name.split("/")
    names = ("/".join(parts[start:]) for start in range(len(parts)))
    return [form for name in names for form in (posixpath.splitext(name)[0], name)]


def _fields(pattern: re.Pattern[str], entry: Entry) -> dict[str, str] | None:
    return next((match.groupdict() for name in _tails(entry) if (match := pattern.fullmatch(name))), None)


def _from_manifest(manifest: Entry, clips: Sequence[Entry], options: DataOptions) -> Labels:
    known: dict[str, list[Entry]] = defaultdict(list)
    for entry in clips:
        for name in (*_tails(entry), str(entry), f"{entry.root.name}/{entry.name}"):
            known[name.casefold()].append(entry)
    labels, pattern = Labels(why=f"it is not in {manifest.name}"), options.pattern and _compile(options.pattern)
    for line, name, span in _read_manifest(manifest):
        path = posixpath.normpath(name.replace("\\", "/"))
        found = list(dict.fromkeys(known.get(path.casefold(), ())))
        found = [entry for entry in found if path in _tails(entry)[:2]] or found
        if len(found) > 1:
            raise fault(manifest, line, f"{quoted(name)} could be {found[0].name} or {found[1].name}")
        if not found:
            labels.missing.append((manifest, fault(manifest, line, f"there is no clip {quoted(name)}")))
            continue
        if pattern and not span.subject:
            span = replace(span, subject=(_fields(pattern, found[0]) or {}).get("subject") or "")
        spans = labels.spans.setdefault(found[0], [])
        if spans and (spans[0].subject, spans[0].split) != (span.subject, span.split):
            raise fault(manifest, line, f"{quoted(name)} has another subject or split above; a recording has one")
        if clash := next((other for other in spans if (other.start, other.end) == (span.start, span.end)), None):
            if clash != span:
                raise fault(manifest, line, f"these frames of {quoted(name)} have another label above")
        else:
            spans.append(span)
    if not labels.spans:
        raise labels.missing[0][1] if labels.missing else DataError(f"{manifest}: there are no rows below the header.")
    labels.spans = {entry: labels.spans[entry] for entry in clips if entry in labels.spans}
    labels.unlabelled = [entry for entry in clips if entry not in labels.spans]
    return labels


def _roles(cells: list[str]) -> dict[str, int]:
    keys = list(enumerate("".join(words_of(cell)) for cell in cells))
    return {role: column for column, key in reversed(keys) for role, form in _COLUMNS.items() if form.fullmatch(key)}


def _read_manifest(manifest: Entry) -> list[tuple[int, str, Span]]:
    rows = read_rows(manifest, decode(manifest, manifest.read()))
    top = next((place for place, (_, cells) in enumerate(rows[:50]) if {"file", "label"} <= set(_roles(cells))), None)
    if top is None:
        raise DataError(
            f"{manifest}: a manifest needs a header with the columns file and label. "
            "It may also have subject, split, and start and end (frames) or start_s and end_s (seconds)."
        )
    roles, width, found = _roles(rows[top][1]), len(rows[top][1]), []
    seconds = not {"start", "end"} & set(roles)
    for line, cells in rows[top + 1 :]:
        if (cells[0].startswith("#") and len(trimmed(cells)) == 1) or cells == rows[top][1]:
            continue
        if len(trimmed(cells)) > width:
            raise fault(manifest, line, f"found {len(trimmed(cells))} fields, but the header has {width}")
        row = defaultdict(str, {role: unescaped(cells[n]) for role, n in roles.items() if n < len(cells)})
        if blank := next((role for role in ("file", "label") if not row[role]), None):
            raise fault(manifest, line, f"the {blank} is blank")
        if row["split"] and row["split"].lower() not in SPLITS:
            raise fault(manifest, line, f"the split must be train, val or test, not {quoted(row['split'])}")
        texts = [row[f"{role}_s" if seconds else role] for role in ("start", "end")]
        start, end = (float(numbers(manifest, [(line, [text])])[0]) if text else None for text in texts)
        if not seconds and any(bound and bound % 1 for bound in (start, end)):
            raise fault(manifest, line, "start and end count frames. For seconds, name the columns start_s and end_s")
        if (start or 0) < 0 or (end is not None and end <= (start or 0)):
            raise fault(manifest, line, "the start must be 0 or more, and before the end")
        split = SPLITS.get(row["split"].lower(), "")
        found.append((line, row["file"], Span(row["label"], row["subject"], split, start, end, seconds)))
    return found
