"""Publishes a verified checkpoint to the Hub."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from moeconv.dialects.modelopt import QUANT_FILE
from moeconv.errors import MoeconvError
from moeconv.jobs.job import explained
from moeconv.jobs.reporting import serve_commands
from moeconv.jobs.verification import Verification, verify
from moeconv.progress import Progress
from moeconv.publishing.card import CardFacts, model_card
from moeconv.publishing.records import hub_source, read_evaluation, read_report, without_local_paths
from moeconv.storage.checkpoint import CONFIG, INDEX
from moeconv.storage.hub import is_hub_id, locate
from moeconv.storage.output import EVALUATION, REPORT, json_bytes
from moeconv.storage.side_files import CHOSEN_RECIPE, side_files
from moeconv.storage.upload import Destination
from moeconv.weights.model import Model, open_model

CARD = "README.md"
_MOST_CARD_BYTES = 2**20


@dataclass(frozen=True)
class Publication:
    repo: str
    commit: str | None  # its URL; None in a dry run
    files: list[str]
    deleted: list[str]
    bytes: int
    card: str
    verification: Verification

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"verification": self.verification.to_dict()}


def check_before_converting(repo_id: str, source: Model, *, private: bool, base_model: str | None, force: bool) -> None:
    """Refuse now what would stop the push after the conversion. This changes nothing on the Hub."""
    destination, files = Destination(repo_id, private), source.checkpoint.files
    _require_hub_id(base_model)
    if not force:
        _refuse_own_base(repo_id, [base_model, files.label if files.revision else None])
    destination.prepare(create=False)


def _require_hub_id(base_model: str | None) -> None:
    if base_model and not is_hub_id(base_model):
        raise MoeconvError(f"--base-model {base_model} is not a Hub id. Write it as owner/name.")


def _refuse_own_base(repo_id: str, bases: list[str | None]) -> None:
    if repo_id.lower() in [base.lower() for base in bases if base]:
        raise MoeconvError(f"{repo_id} is this model's base model. Push to another repository, or pass --force.")


@explained()
def push(
    model: str | Path,
    repo_id: str,
    *,
    private: bool = False,
    revision: str | None = None,
    base_model: str | None = None,
    source: str | Path | None = None,
    engine: str | None = None,
    family: str | Path | None = None,
    device: str | None = None,
    include: str | Sequence[str] = (),
    force: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> Publication:
    """Verify a folder, then upload it with a model card. `revision` is the branch to push to."""
    destination, progress = Destination(repo_id, private, revision), progress or Progress()
    if not Path(model).expanduser().is_dir():
        raise MoeconvError(f"{model} is not a folder. Give the folder to push, then the repository's id.")
    _require_hub_id(base_model)
    try:
        destination.prepare(create=False)
    except MoeconvError as error:
        if not dry_run:
            raise
        progress.notice(f"A real push would stop here: {error}")
        reachable = False
    else:
        reachable = True

    report = read_report(files := locate(model))
    engine = engine or ((report.recipe or {}).get("engine") if report else None)
    verification = verify(
        model, source=source, engine=engine and str(engine), family=family, device=device, progress=progress
    )
    if faults := [each for each in verification.findings if each.severity == "fault"]:
        found = " ".join(f"{each.code}: {each.tensor}. {each.detail}" for each in faults[:3])
        raise MoeconvError(f"{model} is faulty, so nothing was pushed. {found} `moeconv verify` gives the remedies.")

    subject = open_model(model, family=family)
    source_id = str(source) if source and is_hub_id(str(source)) and not Path(source).exists() else None
    if not (base_model := base_model or source_id or hub_source(report, subject.checkpoint.config)):
        progress.notice("The source's Hub id is not known, so the card has no base_model. Pass --base-model.")
    if not force:
        _refuse_own_base(repo_id, [base_model])
    report = report and without_local_paths(report, repo_id, base_model)
    loading = {cell.engine for cell in verification.compatibility if cell.loads} - {"transformers"}
    facts = CardFacts(
        repo_id, base_model, subject.formats, subject.declaration.dialect.name if subject.declaration else None,
        verification.checks,
        [f"{each.code}: {each.effect}" for each in verification.findings], verification.compatibility,
        report.serve if report else serve_commands({name: [] for name in sorted(loading)}, repo_id),
        report, read_evaluation(files),
    )  # fmt: skip
    beside = side_files(subject.checkpoint, include)
    copied = beside.copied
    for notice in beside.notices:
        progress.notice(notice)
    source_card = files.read(CARD, 0, _MOST_CARD_BYTES).decode("utf-8-sig", "replace") if CARD in copied else ""
    card = model_card(source_card, facts)

    names = [
        *subject.checkpoint.shards,
        *copied,
        *(name for name in (INDEX, QUANT_FILE, CHOSEN_RECIPE, EVALUATION, CONFIG) if name in files.sizes),
    ]
    uploads: dict[str, Path | bytes] = {name: files.folder / name for name in names}
    uploads |= {CARD: card.encode()} | ({REPORT: json_bytes(report.to_dict())} if report else {})
    deleted, commit = destination.stale_files(list(uploads)) if reachable else [], None
    if not dry_run:
        destination.prepare()
        commit = destination.upload(
            uploads, f"Upload {' and '.join(subject.formats) or 'bf16'} weights with moeconv", progress
        )
    size = sum(len(data) if isinstance(data, bytes) else files.sizes[name] for name, data in uploads.items())
    return Publication(repo_id, commit, sorted(uploads), deleted, size, card, verification)
