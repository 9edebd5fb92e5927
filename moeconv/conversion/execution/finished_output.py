"""Recognises an output that is finished already, so that a command can be run again even if it had just ended."""

from moeconv.conversion.execution.ranks import Ranks
from moeconv.conversion.planning.plan import Plan
from moeconv.errors import MoeconvError, listing
from moeconv.progress import Progress
from moeconv.report import Report
from moeconv.storage.checksums import matches_checksum
from moeconv.storage.files import Files
from moeconv.storage.output import REPORT, Output
from moeconv.storage.records import read_report

_MODEL_CARD = "README.md"  # the user may edit it


def finished_report(output: Output, plan: Plan, planned: Report, ranks: Ranks, progress: Progress) -> Report | None:
    """Return the stored report if the folder holds this very conversion. Raise if its files have since changed."""
    if output.finished_report().get("fingerprint") != planned.fingerprint:
        return None
    folder = output.folder
    stored = read_report(Files(folder, str(folder)))
    if stored is None:
        return None
    damaged = ranks.from_leader(_damaged_files(output, plan, planned, stored) if ranks.is_leader else [])
    if damaged:
        raise MoeconvError(
            f"{folder} holds this conversion, but {listing(damaged)} has changed since it was written. "
            "Pass --overwrite to convert again, or choose another folder with -o."
        )
    if ranks.is_leader:
        with output.claimed(0):
            output.clear_staging()
        progress.notice(f"{folder} holds this very conversion already. Pass --overwrite to do it again.")
    return stored


def _damaged_files(output: Output, plan: Plan, planned: Report, stored: Report) -> list[str]:
    damaged = []
    config = plan.model.checkpoint.layout.config
    if (output.folder / config).read_bytes() != plan.configs[config]:
        damaged.append(config)
    for name in sorted({*planned.files, *stored.files} - {config, REPORT, _MODEL_CARD}):
        checksum = stored.checksums.get(name)
        if checksum is None or not matches_checksum(output.folder, name, checksum):
            damaged.append(name)
    return damaged
