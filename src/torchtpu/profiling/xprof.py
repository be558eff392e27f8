"""Writes XLA's trace for XProf, with one more plane that names the work."""

import json
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import jax

from torchtpu.profiling import runs, scopes
from torchtpu.profiling.runs import Span
from torchtpu.profiling.tracer import Piece, name_of

PLANE = "/device:CUSTOM:0 torchtpu"


def write(pieces: Sequence[Piece], directory: str, rank: str | None = None) -> None:
    traced = [piece for piece in pieces if piece.trace]
    for number, piece in enumerate([piece for piece in traced if piece.launches] or traced[:1]):
        # Serialized messages merge when they are joined.
        trace = piece.trace + _plane_for(piece)
        suffix = "".join(f"_{part}" for part in (rank, number or None) if part is not None)
        if not suffix:
            piece.export(trace, directory)
            continue
        with tempfile.TemporaryDirectory() as scratch:
            piece.export(trace, scratch)
            for file in [*Path(scratch).glob("plugins/profile/*/*")]:
                host, *ending = file.name.rsplit(".", 2 if file.suffix == ".pb" else 3)
                file.rename(file.with_name(".".join([host + suffix, *ending])))
            shutil.copytree(scratch, directory, dirs_exist_ok=True)


def _plane_for(piece: Piece) -> bytes:
    zero, found = runs.read(piece)
    lines: dict[str, Iterable[Span]] = {
        "Scopes": scopes.nested_spans(found),
        "Programs": [Span(run.start, run.end, run.program) for run in found],
    }
    for thread in dict.fromkeys(event.thread for event in piece.events):
        lines[f"Compiler {len(lines) - 1}"] = [
            Span(event.start - zero, (event.end or event.start) - zero, name_of(event))
            for event in piece.events
            if event.thread == thread
        ]
    ids: dict[str, int] = {}
    parts = [f"name: {_quoted(PLANE)}"]
    for number, (title, spans) in enumerate(lines.items()):
        events = (
            f"events {{ metadata_id: {ids.setdefault(name, len(ids) + 1)} "
            f"offset_ps: {round(1000 * start)} duration_ps: {round(1000 * (end - start))} }}"
            for start, end, name in sorted(spans, key=lambda span: (span.start, -span.end))
        )
        parts.append(f"lines {{ id: {number} name: {_quoted(title)} {' '.join(events)} }}")
    for name, key in ids.items():
        parts.append(f"event_metadata {{ key: {key} value {{ id: {key} name: {_quoted(name)} }} }}")
    return jax.profiler.ProfileData.text_proto_to_serialized_xspace(
        f"planes {{ {' '.join(parts)} }}"
    )


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
