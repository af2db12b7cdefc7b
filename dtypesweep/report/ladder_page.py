"""The README.md of a ladder's folder, for the hub. It replaces only a page that it wrote itself."""

import hashlib
import os
import shlex
from pathlib import Path

import yaml

from dtypesweep.checkpoints.model_card import ModelCard
from dtypesweep.commands.quantize.job import QuantizeJob, Refusal
from dtypesweep.commands.quantize.records import QuantizeReport
from dtypesweep.files import drafting
from dtypesweep.report import render
from dtypesweep.report.quantize_view import RESCALED, ladder_table, scoring, where_it_loads
from dtypesweep.report.view import View
from dtypesweep.runtimes import LLAMA_CPP

_COPIED_FACTS = "license", "license_name", "license_link", "language", "pipeline_tag"
_SEAL = "<!-- dtypesweep wrote this page, and replaces it only while it is unchanged: {} -->\n"
_METHODS = {
    "gptq": "by GPTQ, which makes up for each error in the columns and the matrices after it",
    "mse": "to nearest, with the scales of least squared error",
    "absmax": "to nearest",
}


def _sealed(text: str) -> str:
    return text + _SEAL.format(hashlib.sha256(text.encode()).hexdigest()[:16])


def _is_ours(page: Path) -> bool:
    """Git may have changed its line endings."""
    text = page.read_text(encoding="utf-8", errors="replace")
    return text == _sealed(text[: -len(_sealed(""))])


def _front_matter(card: ModelCard, runtime_tags: list[str]) -> str:
    facts = {key: card.facts[key] for key in _COPIED_FACTS if key in card.facts}
    if card.hub_id:
        facts |= {"base_model": card.hub_id, "base_model_relation": "quantized"}
    # In quotes and on one line, no value can end the block.
    block = yaml.safe_dump(facts | {"tags": runtime_tags}, default_style='"', width=1 << 30)
    return f"---\n{block}---\n"


def _command(job: QuantizeJob) -> list[str]:
    """Names files without their folders, which are nobody else's business."""
    request, kind = job.request, "size" if job.goal.has_sizes else "kl"
    source, scored = request.source, request.scoring
    words = ["dtypesweep", "quantize", "--model", job.card.hub_id or job.card.name]
    words += ["--runtime", job.runtime.name] * (job.runtime.name != LLAMA_CPP)
    words += [f"--max-{kind}", ",".join(map(str, job.goal.limits))]
    for pattern, dtype in job.workload.recipe.overrides:
        words += ["--set", f"{pattern}={dtype}"]
    files = {
        "text": scored.text,
        "calibration": request.calibration_text,
        "tokenizer": source.tokenizer,
    }
    given: dict[str, object] = {flag: path and Path(path).name for flag, path in files.items()}
    given |= {"revision": source.revision, "seed": source.seed, "fit": request.rounding.fit}
    given["scale"] = request.rounding.scale
    given["calibration-tokens"] = request.calibrating and request.calibrating.tokens
    given |= {"seq-len": scored.seq_len, "batch": scored.batch, "max-tokens": scored.max_tokens}
    for flag, value in (given | {"activations": job.activations}).items():
        words += [] if value is None else [f"--{flag}", str(value)]
    words += ["--no-mtp"] * (not job.mtp) + ["--no-rescale"] * (not job.rescale)
    return [*words, "--save", job.path.resolve().name]


def _code_block(words: list[str]) -> str:
    """An indented block has no fence for its text to close."""
    return "    " + shlex.join(map(render.printable, words))


def ladder_page(job: QuantizeJob, report: QuantizeReport) -> str:
    saved = [row for row in report.results if row.file]
    table = View("quantize", report, type(saved[0]), [ladder_table(saved)], [])
    first = next(file.run_command for file in report.files if file.run_command)
    running = [Path(word).name if word == saved[0].file else word for word in first]
    sampled = str(report.settings["calibration"]).startswith("seed:")
    paragraphs = [
        f"# {render.escaped(job.card.name)}, quantised",
        render.as_markdown(table).strip(),
        "KL is the divergence from the original model's predictions, so lower is better. "
        f"Each file was read back and {render.escaped(scoring(report))}.",
        _code_block(running),
        *map(render.escaped, where_it_loads(report)),
        "## Method",
        f"dtypesweep {report.versions['dtypesweep']} chose a type for each matrix, for the least "
        f"KL in each size, and rounded it {_METHODS[report.settings['fit']]}. It calibrated on "
        f"{'text that the model wrote' if sampled else 'another text'}, and not on the scored one.",
        *[RESCALED] * report.rescaled,
        _code_block(_command(job)),
    ]
    return _sealed(
        _front_matter(job.card, [job.runtime.hub_tag, "dtypesweep"])
        + "\n"
        + "".join(f"{text}\n\n" for text in paragraphs)
    )


def write_ladder_page(job: QuantizeJob | Refusal, report: QuantizeReport) -> None:
    """Does nothing unless a ladder's files were saved."""
    if isinstance(job, Refusal) or not (job.goal.is_ladder and report.path):
        return
    page = job.path / "README.md"
    try:
        if os.path.lexists(page) and not (page.is_file() and _is_ours(page)):
            report.warn(f"{page} is not as dtypesweep wrote it, so it is left as it is")
            return
        with drafting(page) as (draft, publish):
            draft.write_bytes(ladder_page(job, report).encode())
            publish()
    except OSError as error:
        report.warn(f"cannot write {page}: {error.strerror}")
