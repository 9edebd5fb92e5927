"""Publishes a verified checkpoint to the Hub."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, cast

from moeconv.engines.kv_cache import cache_rules
from moeconv.engines.registry import SERVING_ENGINES, EngineName, serve_commands
from moeconv.errors import Malformed, MoeconvError, listing
from moeconv.models.dialects.modelopt import QUANT_FILE
from moeconv.models.kv_cache import cached_attention, stored_cache
from moeconv.models.model import Model, open_model
from moeconv.numerics.devices import explained
from moeconv.paths import typed_path
from moeconv.progress import Progress
from moeconv.publishing.card import CardFacts, card_section, inherited_card
from moeconv.publishing.card_file import CARD, Card
from moeconv.publishing.card_sources import card_name, card_to_publish, commit_title, folder_card
from moeconv.publishing.links import links_out
from moeconv.publishing.provenance import (
    hub_source,
    local_paths,
    public_evaluation,
    public_report,
    source_branch,
    without_local_paths,
)
from moeconv.publishing.replacement import replaced_files, rival_files
from moeconv.publishing.upload import Changes, Destination, RepoContents
from moeconv.report import MIN_TOKENS, Evaluation, Report, describe_kv_cache, is_inconclusive
from moeconv.storage.file_layouts import file_layout_of
from moeconv.storage.files import Files
from moeconv.storage.hub import is_hub_id, locate
from moeconv.storage.links import untrusted_links
from moeconv.storage.output import EVALUATION, REPORT, json_bytes
from moeconv.storage.records import read_evaluation, read_report
from moeconv.storage.side_files import CHOSEN_RECIPE, RESCALING, side_files
from moeconv.verification.api import Verification, verify

_DESCRIPTIONS = (QUANT_FILE, CHOSEN_RECIPE, RESCALING, REPORT, EVALUATION)


@dataclass(frozen=True)
class Publication:
    """What `push` uploaded, or would upload.

    Attributes:
        repo: The repository's id.
        commit: The commit's URL, or None after a dry run.
        files: The uploaded files.
        deleted: The files of the old model that the commit deletes.
        bytes: The size of the uploaded files.
        card: The text of the model card.
        verification: The result of verifying the folder, which found no fault.
    """

    repo: str
    commit: str | None
    files: list[str]
    deleted: list[str]
    bytes: int
    card: str
    verification: Verification

    def to_dict(self) -> dict[str, Any]:
        """Return the publication as JSON values, as `--json` prints it."""
        return asdict(self) | {"verification": self.verification.to_dict()}


@explained()
def check_before_converting(repo_id: str, source: Model, *, private: bool, base_model: str | None, force: bool) -> None:
    """Refuse now what would stop the push after the conversion. This changes nothing on the Hub."""
    destination = Destination(repo_id, private)
    files = source.checkpoint.files
    _require_hub_id(base_model)
    source_card = folder_card(files, side_files(source.checkpoint).copied)
    origin = hub_source(files.label, files.revision)
    if not force:
        _refuse_own_base(repo_id, [base_model, origin, files.label, *source_card.base_models])
    destination.prepare(create=False)
    card = inherited_card(source_card, _other_than(repo_id, base_model or origin), formats=[])
    destination.validate_card(card_to_publish(card, source_card, destination.contents(), force))


@explained()
def push(
    model: str | Path,
    repo_id: str,
    *,
    private: bool = False,
    revision: str | None = None,
    base_model: str | None = None,
    source: str | Path | None = None,
    engine: EngineName | None = None,
    family: str | Path | None = None,
    device: str | None = None,
    include: str | Sequence[str] = (),
    force: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> Publication:
    """Verify a folder, then upload it to the Hub with a model card, in one commit.

    Args:
        model: The folder to push.
        repo_id: The repository, as `owner/name`. It is made if it does not exist.
        private: Make a new repository private. An existing public one is refused.
        revision: The branch to push to. It is made if it does not exist.
        base_model: The Hub id that the card names as the base model. By default it is the source's, if that is known.
        source: The model that the folder was made from, to compare every weight with.
        engine: Verify for this engine alone. By default it is the one in the conversion's recipe, if any.
        family: A TOML file that describes the model's family.
        device: Where to verify: "cpu", "cuda" or "cuda:N". By default a GPU is used, if there is one.
        include: Globs of more files to upload.
        force: Push despite a failed evaluation, over the base model, or over edits to the card that cannot be kept.
        dry_run: Make the checks and the card, and change nothing on the Hub.
        progress: Receives the progress and the notices.

    Returns:
        The commit, the files and the card.

    Raises:
        MoeconvError: The checkpoint has a fault, the push needs `force`, or the Hub refuses it or cannot be reached.
    """
    destination = Destination(repo_id, private, revision)
    progress = progress or Progress()
    if not typed_path(model).is_dir():
        raise MoeconvError(f"{model} is not a folder. Give the folder to push, then the repository's id.")
    _require_hub_id(base_model)
    reachable = _check_access(destination, dry_run, progress)

    files = locate(model)
    layout = file_layout_of(files.sizes)
    descriptions = [name for name in (layout.config, layout.index, *_DESCRIPTIONS) if name in files.sizes]
    uploads: dict[str, Path | bytes] = {name: _own_file(files, name) for name in descriptions}
    try:
        subject = open_model(model, family=family)
    except Malformed as error:
        raise _faulty(model, [f"{error.code}: {error}"]) from error
    beside = side_files(subject.checkpoint, include)
    uploads |= {name: _own_file(files, name) for name in [*subject.checkpoint.shards, *beside.copied]}
    secrets = sorted(untrusted_links(subject.checkpoint) & uploads.keys())
    if secrets:
        raise MoeconvError(
            f"{files.show(secrets[0])} links to a file that is not the model's, so nothing was pushed. Remove the link."
        )
    uploads.pop(card_name(beside.copied), None)
    source_card = folder_card(files, beside.copied)
    report = read_report(files)
    evaluation = read_evaluation(files)

    origins = _hub_origins(base_model, source, report)
    if not force:
        if evaluation and not evaluation.passed:
            raise _failed_evaluation(files, evaluation)
        # Another branch of the base model's repository replaces nothing.
        if revision in (None, "main", source_branch(report) if report else None):
            _refuse_own_base(repo_id, [*origins, report.source.model if report else None, *source_card.base_models])
    base_model = _other_than(repo_id, origins[0]) if origins else None
    for notice in [*beside.notices, *_card_notices(files, source_card, origins), *_evaluation_notices(evaluation)]:
        progress.notice(notice)

    # The card is checked before the weights are, since reading them all takes long.
    card = inherited_card(source_card, base_model, subject.formats)
    contents = destination.contents() if reachable else RepoContents(repo_id)
    card_text = card_to_publish(card, source_card, contents, force)
    if reachable:
        destination.validate_card(card_text)

    target_engine = engine or _recipe_engine(report)
    verification = verify(model, source=source, engine=target_engine, family=family, device=device, progress=progress)
    faults = [finding for finding in verification.findings if finding.severity == "fault"]
    if faults:
        raise _faulty(model, [f"{fault.code}: {fault.tensor}. {fault.detail}" for fault in faults])

    facts = _public_facts(repo_id, base_model, subject, verification, report, evaluation)
    card = replace(card, section=card_section(facts))
    if facts.report:
        uploads[REPORT] = json_bytes(facts.report.to_dict())
    if facts.evaluation:
        uploads[EVALUATION] = json_bytes(facts.evaluation.to_dict())

    def changes_to(current: RepoContents) -> Changes:
        text = card_to_publish(card, source_card, current, force)
        return Changes({CARD: text.encode()}, replaced_files(current, uploads, layout))

    commit = None
    changes = changes_to(contents)
    rivals = rival_files(contents, [*uploads, *changes.deleted])
    if rivals:
        progress.notice(f"{repo_id} keeps {listing(rivals)}, which an engine may load instead. Delete what is stale.")
    if not dry_run:
        destination.prepare()
        commit, changes = destination.upload(uploads, changes_to, commit_title(subject.formats), progress)
    sent = {**uploads, **changes.written}
    size = sum(len(data) if isinstance(data, bytes) else files.sizes[name] for name, data in sent.items())
    return Publication(
        repo=repo_id,
        commit=commit,
        files=sorted(sent),
        deleted=changes.deleted,
        bytes=size,
        card=changes.written[CARD].decode(),
        verification=verification,
    )


def _check_access(destination: Destination, dry_run: bool, progress: Progress) -> bool:
    """Returns whether the Hub can be asked. A dry run goes on without it."""
    try:
        destination.prepare(create=False)
    except MoeconvError as error:
        if not dry_run:
            raise
        progress.notice(f"A real push would stop here: {error}")
        return False
    return True


def _own_file(files: Files, name: str) -> Path:
    if links_out(files.folder, name):
        raise MoeconvError(
            f"{files.show(name)} links out of the model's folder, so nothing was pushed. "
            "Remove the link, or put a copy of the file in its place."
        )
    return files.folder / name


def _require_hub_id(base_model: str | None) -> None:
    if base_model and not is_hub_id(base_model):
        raise MoeconvError(f"--base-model {base_model} is not a Hub id. Write it as owner/name.")


def _hub_origins(base_model: str | None, source: str | Path | None, report: Report | None) -> list[str]:
    """The Hub models that this one is known to be made from. The user's word comes first."""
    origins = [base_model]
    if source:
        files = locate(source)
        origins.append(hub_source(files.label, files.revision))
    if report:
        origins.append(hub_source(report.source.model, report.source.revision))
    return [origin for origin in origins if origin]


def _other_than(repo_id: str, base_model: str | None) -> str | None:
    """A repository is not its own base model."""
    return base_model if base_model and base_model.lower() != repo_id.lower() else None


def _refuse_own_base(repo_id: str, bases: list[str | None]) -> None:
    if repo_id.lower() in [base.lower() for base in bases if base]:
        raise MoeconvError(
            f"{repo_id} is this model's base model, and the push would replace its weights. "
            "Push to another repository, or pass --force."
        )


def _faulty(model: str | Path, faults: list[str]) -> MoeconvError:
    found = " ".join(faults[:3])
    return MoeconvError(f"{model} is faulty, so nothing was pushed. {found} `moeconv verify` gives the remedies.")


def _failed_evaluation(files: Files, evaluation: Evaluation) -> MoeconvError:
    failed = [result.text for result in evaluation.texts if not result.passed]
    failed += [result.task for result in evaluation.tasks if not result.passed]
    return MoeconvError(
        f"{files.show(EVALUATION)} records a failed evaluation on {listing(failed)}, so nothing was pushed. "
        "Quantize more gently and run `moeconv eval` again, or pass --force to publish it with that result."
    )


def _card_notices(files: Files, source_card: Card, origins: list[str]) -> list[str]:
    notices = []
    if not origins:
        notices.append("The source's Hub id is not known, so the card names no base model. Pass --base-model.")
    if source_card.unreadable_metadata:
        notices.append(
            f"The metadata of {files.show(CARD)} is not plain YAML, so the card shows it as text. "
            "Correct it if the Hub should know the licence."
        )
    return notices


def _evaluation_notices(evaluation: Evaluation | None) -> list[str]:
    if evaluation is None or not any(is_inconclusive(result) for result in evaluation.texts):
        return []
    return [
        f"{EVALUATION} holds a result on fewer than {MIN_TOKENS} tokens, which the card does not count as a pass. "
        "Run `moeconv eval` again on a longer text."
    ]


def _recipe_engine(report: Report | None) -> EngineName | None:
    """Return the engine that the conversion was made for. `verify` checks the stored name."""
    if report is None or not report.recipe or not report.recipe.get("engine"):
        return None
    return cast(EngineName, str(report.recipe["engine"]))


def _public_facts(
    repo_id: str,
    base_model: str | None,
    subject: Model,
    verification: Verification,
    report: Report | None,
    evaluation: Evaluation | None,
) -> CardFacts:
    paths = local_paths(report) if report else {}
    report = public_report(report, repo_id) if report else None
    verification = without_local_paths(verification, paths)
    cells = [cell for cell in verification.compatibility if cell.loads and cell.engine in SERVING_ENGINES]
    loading = {cell.engine: cell.flags for cell in reversed(cells)}  # the flags of the oldest GPU that serves it
    cache = stored_cache(subject)
    config = subject.quantization.config if subject.quantization else {}
    attention = cached_attention(subject)
    flags = {name: [*loading[name], *cache_rules(name).flags(config, attention)] for name in sorted(loading)}
    return CardFacts(
        repo=repo_id,
        base_model=base_model,
        formats=subject.formats,
        dialect=subject.quantization.dialect.name if subject.quantization else None,
        verification=verification.checks,
        warnings=[f"{finding.code}: {finding.effect}" for finding in verification.findings],
        compatibility=verification.compatibility,
        serve=report.serve if report else serve_commands(flags, repo_id),
        report=report,
        evaluation=public_evaluation(evaluation, paths) if evaluation else None,
        kv_cache=cache.kind and describe_kv_cache(cache.kind, cache.origin(subject.checkpoint.files)),
    )
