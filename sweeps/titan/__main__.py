"""python -m sweeps.titan [NAME ...]: with no names, also rewrites the table in the docs."""

import functools
import importlib.metadata
import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks import figures
from sweeps.titan import assets

_ROOT = Path(__file__).parents[2]
_WORK = _ROOT / "build" / "titan-runs"
_BATCH, _STEPS, _RESUMED_AT = 4, 8, 4
_TOLERANCES = {"float32": 2e-3, "bfloat16": 5e-2}
_HEADER = [
    "Model",
    "Ranks",
    "Parallelism and options",
    "Largest difference in a loss",
    "Compiles in the last step",
]
# The length of a sequence. Context parallelism needs 256 tokens for each of its ranks.
_MODELS = {"llama3": 512, "qwen3": 128, "deepseek_v3": 128, "gpt_oss": 128}
_DEGREES = {
    "HSDP": "data_parallel_replicate",
    "tensor": "tensor_parallel",
    "context": "context_parallel",
    "pipeline": "pipeline_parallel",
    "expert": "expert_parallel",
}


class Run(NamedTuple):
    model: str
    ranks: int
    # Each is over two ranks. FSDP2 takes the ranks that are left.
    forms: tuple[str, ...] = ()
    compiles: bool = False
    resumes: bool = False
    dtype: str = "float32"

    @property
    def data_ranks(self):
        return self.ranks // 2 ** len({*self.forms} & {"tensor", "context", "pipeline"})

    @property
    def features(self):
        extras = ["compiled"] * self.compiles + ["resumed"] * self.resumes
        extras += [self.dtype] * (self.dtype != "float32")
        return [
            *["FSDP2"] * (self.data_ranks > 1 and "HSDP" not in self.forms),
            *self.forms,
            *extras,
        ]

    @property
    def name(self):
        return "-".join([self.model, str(self.ranks), *self.features])


RUNS = [
    Run("llama3", 2, resumes=True),
    Run("llama3", 2, ("context",)),
    Run("llama3", 2, ("pipeline",)),
    Run("llama3", 4, ("tensor",), compiles=True),
    Run("qwen3", 2, ("tensor",), dtype="bfloat16"),
    Run("qwen3", 4, ("HSDP",)),
    Run("deepseek_v3", 2, ("expert",), compiles=True),
    Run("deepseek_v3", 4, ("expert",)),
    # Its experts give bfloat16, whatever they are given.
    Run("gpt_oss", 2, ("expert",), dtype="bfloat16"),
    Run("gpt_oss", 4, ("pipeline", "expert"), dtype="bfloat16"),
]


def train(run, name, **settings):
    """The log of one launch."""
    length = _MODELS[run.model]
    corpus = _WORK / f"corpus-{length}-{run.data_ranks}"
    settings = {
        "module": run.model,
        "config": f"{run.model}_debugmodel",
        "dump_folder": _WORK / run.name,
        "hf_assets_path": assets.write_tokenizer(_WORK / "tokenizer"),
        "dataloader.dataset_path": assets.write_corpus(
            corpus, length, _BATCH, _STEPS + 1, run.data_ranks
        ),
        "training.seq_len": length,
        "training.local_batch_size": _BATCH // run.data_ranks,
        "training.steps": _STEPS,
        "training.mixed_precision_param": run.dtype,
        "training.disable_cuda_graphs": True,
        "metrics.disable_color_printing": True,
        "parallelism.pipeline_parallel_schedule": "1F1B",
        # A step that compiles may take longer than the default allows.
        "comm.train_timeout_seconds": 600,
        "checkpoint.enable": True,
        "compile.enable": run.compiles,
        "debug.seed": 0,
        **{f"parallelism.{_DEGREES[form]}_degree": 2 for form in run.forms},
        **settings,
    }
    flags = [f"--{k}" if v is True else f"--{k}={v}" for k, v in settings.items() if v is not False]
    with socket.create_server(("127.0.0.1", 0)) as server:
        place = "--master-addr=127.0.0.1", f"--master-port={server.getsockname()[1]}"
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={run.ranks}"]
    variables = {"TORCH_TPU_PLATFORM": "cpu", "HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    log = _WORK / f"{run.name}-{name}.log"
    with log.open("w") as output:
        command = [*launcher, *place, "-m", "sweeps.titan.rank", *flags]
        status = subprocess.call(command, stdout=output, stderr=output, env=variables | os.environ)
    if status:
        raise RuntimeError(f"It failed. See {log}.")
    return log.read_text()


@functools.cache
def seed_of(model):
    path = _WORK / model / "checkpoint" / "step-0"
    if not path.exists():
        settings = {"checkpoint.create_seed_checkpoint": True, "dump_folder": _WORK / model}
        train(Run(model, 1), "seed", **settings)
    return path


def losses_in(log):
    """Each rank logs a loss, but in a pipeline only the last stage's is real."""
    found = re.findall(r"step: +(\d+) +loss: +(-?[\d.]+|nan|inf)", log)
    return {int(step): float(loss) for step, loss in found if not float(loss) < 0}


def trained(run):
    """The log of all steps, and the losses of those that were run again from a checkpoint."""
    shutil.rmtree(_WORK / run.name, ignore_errors=True)
    settings = {"checkpoint.initial_load_path": seed_of(run.model), "checkpoint.load_only": True}
    if not run.resumes:
        return train(run, "trained", **settings), None
    settings |= {"checkpoint.load_only": False, "checkpoint.interval": _RESUMED_AT}
    log = train(run, "trained", **settings)
    shutil.rmtree(_WORK / run.name / "checkpoint" / f"step-{_STEPS}")
    return log, losses_in(train(run, "resumed", **settings))


@functools.cache
def expected_of(model, dtype):
    return losses_in(trained(Run(model, 1, dtype=dtype))[0])


def outcome(run):
    """The largest difference in a loss, and the new programs in the last step on any rank."""
    expected, (log, resumed) = expected_of(run.model, run.dtype), trained(run)
    losses, steps = losses_in(log), [*range(1, _STEPS + 1)]
    if [*sorted(losses)] != steps or not expected[_STEPS] < 0.9 * expected[1]:
        raise RuntimeError(f"It did not learn: {losses}, and on one rank {expected}.")
    if run.resumes and resumed != {step: losses[step] for step in steps[_RESUMED_AT:]}:
        raise RuntimeError(f"It resumed with {resumed}, after {losses}.")
    programs = []
    for rank in range(run.ranks):
        counts = [*map(json.loads, re.findall(rf"statistics {rank} (\{{.*?\}}\}})", log))]
        before, last = counts[-2:]
        assert len(counts) == _STEPS
        if last["on_host"]:
            raise RuntimeError(f"These ran on the host: {last['on_host']}.")
        programs.append(last["programs"] - before["programs"])
    return max(abs(losses[step] - expected[step]) for step in steps), max(programs)


def main(*names):
    _WORK.mkdir(parents=True, exist_ok=True)
    commit = figures.commit()
    rows, has_failed = [], False
    for run in (run for run in RUNS if not names or any(name in run.name for name in names)):
        try:
            difference, programs = outcome(run)
            cells = f"{difference:.1e}", str(programs)
            has_failed |= programs > 0 or not difference <= _TOLERANCES[run.dtype]
        except RuntimeError as error:
            print(run.name, error)
            cells, has_failed = ("fails", ""), True
        rows.append([f"`{run.model}`", str(run.ranks), ", ".join(run.features), *cells])
        print(*rows[-1], sep=" | ", flush=True)
    if not names:
        versions = [f"{n} {importlib.metadata.version(n)}" for n in ("torchtitan", "torch", "jax")]
        text = f"Run at commit {commit}, with {', '.join(versions)}.\n\n"
        page = _ROOT / "docs" / "compatibility.md"
        figures.fill(page, text + figures.table(_HEADER, rows), "torchtitan")
    return has_failed


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
