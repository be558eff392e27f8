"""What `torchtpu check` found, as text and as JSON."""

import dataclasses
import itertools
import json
import os

from torchtpu.preflight.levels import best_level, limits_of
from torchtpu.runtime.chips import format_bytes

# In the order of the report.
TITLES = {
    "script_error": "The script failed",
    "refused": "Refused for a TPU",
    "out_of_memory": "Out of device memory",
    "unused_device": "Nothing was checked",
    "cuda_only": "CUDA only",
    "recompile": "Recompiles",
    "no_replay": "Captured steps that are not replayed",
    "exact_shape": "Ops that cannot run on padded shapes",
    "host_fallback": "Host fallbacks",
    "host_read": "Host reads inside a loop",
    "float64": "float64",
    "matmul_precision": 'float32 matmuls at "highest" precision',
    "mxu_waste": "Shapes that waste the matrix unit, worst first",
}
_FATAL = ("script_error", "refused", "out_of_memory")
_MOST_SHOWN = 8


@dataclasses.dataclass(frozen=True)
class Finding:
    kind: str
    file: str
    line: int
    message: str
    remedy: str


@dataclasses.dataclass(frozen=True)
class Report:
    chip: str
    hbm_bytes: int
    findings: list[Finding]
    peak_bytes: int = 0
    programs: int = 0
    steps: int = 0
    stopped_at_limit: bool = False
    level: str = dataclasses.field(default_factory=best_level)

    @property
    def would_fail(self) -> bool:
        return any(finding.kind in _FATAL for finding in self.findings)

    def as_json(self) -> str:
        derived = {"would_fail": self.would_fail, "limits": limits_of(self.level)}
        return json.dumps(derived | dataclasses.asdict(self), indent=2)

    @classmethod
    def from_json(cls, text: str) -> "Report":
        fields = json.loads(text)
        del fields["would_fail"], fields["limits"]
        return cls(**fields | {"findings": [Finding(**found) for found in fields["findings"]]})

    def __str__(self) -> str:
        lines = []
        for kind, title in TITLES.items():
            found = [finding for finding in self.findings if finding.kind == kind]
            lines += [title] if found else []
            for remedy, group in itertools.groupby(found[:_MOST_SHOWN], lambda f: f.remedy):
                lines += [f"  {os.path.relpath(f.file)}:{f.line}: {f.message}" for f in group]
                lines.append(f"    Remedy: {remedy}")
            if len(found) > _MOST_SHOWN:
                lines.append(f"  ... and {len(found) - _MOST_SHOWN} more, which --json lists")
            lines += [""] if found else []
        ending = " (the limit; later code was not checked)" if self.stopped_at_limit else ""
        verdict = "would fail" if self.would_fail else "met no error"
        return "\n".join(
            [
                *lines,
                f"Steps run on the stand-in: {self.steps}{ending}",
                f"Programs {self.level} for {self.chip}: {self.programs}. None ran on a TPU.",
                *limits_of(self.level),
                f"Peak HBM: {format_bytes(self.peak_bytes)} of {format_bytes(self.hbm_bytes)}",
                f"The script {verdict} for {self.chip}.",
            ]
        )
