"""The `engines.<name>` lines in the files of formats and families. Where a line is missing, the answer is unknown."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum

from moeconv.models.dialects.scheme import StorageScheme, schemes_of
from moeconv.models.families.config import ModelConfig
from moeconv.models.globs import matches


class Verdict(Enum):
    """Whether an engine loads something."""

    LOADS = "loads"
    UNKNOWN = "unknown"
    REFUSES = "refuses"  # it raises, or it loads wrong weights

    @classmethod
    def of(cls, loads: bool | None) -> "Verdict":
        if loads is None:
            return cls.UNKNOWN
        return cls.LOADS if loads else cls.REFUSES

    @classmethod
    def worst(cls, verdicts: Iterable["Verdict"]) -> "Verdict":
        """The verdict on a whole, from the verdicts on its parts."""
        found = set(verdicts)
        for verdict in (cls.REFUSES, cls.UNKNOWN):
            if verdict in found:
                return verdict
        return cls.LOADS


@dataclass(frozen=True)
class SchemeRule:
    """What one engine does with one storage scheme."""

    loads: bool | None = None
    reason: str | None = None  # why it does not load, where there is more to say than that
    only_families: tuple[str, ...] | None = None
    except_families: tuple[str, ...] = ()
    # A family's own `loads` says nothing of a scheme that has one of these two. The first lists the families for which
    # `loads` is known. The second names the format whose results in `trials.toml` hold for this scheme.
    known_families: tuple[str, ...] | None = None
    trial: str | None = None
    caveat: str | None = None  # what to know before serving it, as the rest of a sentence after the engine's title
    mixes: bool = True  # whether it loads beside other formats in one checkpoint
    # The oldest generation of GPU that serves it, as 90 for sm90. Without it, every generation is unknown.
    least_arch: int | None = None
    most_arch: int | None = None
    only_amd: bool = False  # it fails on every generation of NVIDIA's
    # Under tensor parallelism, a rank's share of an MLP's width must be a multiple of this, and of the scheme's
    # groups. Without it, only one rank is known to work.
    share_multiple: int | None = None
    splits_groups: bool = False  # it halves the groups of routed experts until they fit a rank, down to that multiple
    blackwell_share_multiple: int | None = None  # replaces it for gated routed experts, from sm100 on
    also_takes: tuple[str, ...] = ()  # other suffixes under which the engine finds the block scales
    needs_keys: tuple[str, ...] = ()  # of the quantization config, whatever their values
    builds_mtp_unquantized: bool = False  # whatever the config says of those layers
    skip_stops_fusion: bool = False  # a shared expert in the skip list is then not loaded into a routed slot
    compares_shared_expert: bool = False  # one to which the config gives another format counts as skipped
    spares_shared_expert: bool = (
        False  # moeconv relies on the skip list, and so does not quantize a shared expert unasked
    )
    stops_fusion: bool = False  # no shared expert is loaded into a routed slot, whatever its format
    # Of "linears" and "experts", where it learns from the shards what is unquantized, unless the config lists modules.
    finds_unquantized: tuple[str, ...] = ()
    takes_reordered: bool | None = None  # groups whose columns are not neighbours, as with GPTQ's `desc_act`

    def suits(self, family: str) -> bool:
        return family not in self.except_families and (self.only_families is None or family in self.only_families)

    def verdict(self, family: str) -> Verdict:
        if self.loads and self.known_families is not None and family not in self.known_families:
            return Verdict.UNKNOWN
        return Verdict.of(self.loads)


@dataclass(frozen=True)
class FamilyRule:
    """What one engine does with one family. The globs match "<format> <dialect>"."""

    loads: bool | None = None
    reason: str | None = None  # why `loads` is false or unknown, or why no scheme that moeconv writes loads
    through_transformers: bool = False  # the engine has no class of its own, and runs transformers' model
    refuses: tuple[str, ...] = ()  # globs of the schemes that do not load for this family
    all_dialects: bool = True  # False if `loads` speaks only of each format's default dialect
    least_arch: dict[str, int] = field(default_factory=dict)  # by a glob of schemes, where it is above the scheme's own
    loads_stacked: tuple[str, ...] = ()  # globs of the schemes that also load as `experts.gate_up_proj` stacks
    only_stacked: bool = False  # it has no mapping from per-expert names
    quantizes_router: bool = False  # unless the skip list names it
    quantizes_towers: bool = False
    # The engine loads the shared expert into a routed expert's slot if the config has these values. An empty table
    # means always, and None never.
    fuses_shared_expert_if: dict[str, int] | None = None
    heeds_skipped_shared_expert: bool = True  # False if it fuses even where the scheme has `skip_stops_fusion`
    # By a glob of schemes, the one name that such an engine does look up in the skip list. `{shared}` is the module.
    fuses_unless_skipped: dict[str, str] = field(default_factory=dict)
    # The engine looks modules up under names of its own, and does not translate the skip list. Each key is replaced
    # in turn, as plain text, in "^<module>$".
    renames: dict[str, str] = field(default_factory=dict)
    translates_skip_list: tuple[str, ...] = ()  # globs of the schemes under which it does translate it
    skips_by_suffix: tuple[str, ...] = ()  # globs of the schemes under which an entry matches a name's end too
    may_not_quantize: tuple[str, ...] = ()  # globs of the linears that some configs leave unquantized without an entry
    also_skip: dict[str, tuple[str, ...]] = field(default_factory=dict)  # by dialect, more entries for the skip list

    @property
    def why_refused(self) -> str:
        """The end of a message about a refusal. It is empty where `reason` only says why nothing is known."""
        explains_refusal = self.loads is not None or self.only_stacked
        return f": {self.reason}" if self.reason and explains_refusal else ""

    def refuses_scheme(self, label: str) -> bool:
        return matches(label, self.refuses)

    def verdict(self, scheme: StorageScheme) -> Verdict:
        if self.refuses_scheme(scheme.label):
            return Verdict.REFUSES
        is_default = not scheme.read_only and scheme.dialect == schemes_of(scheme.format)[0].dialect
        if self.loads and not (self.all_dialects or is_default or scheme.stacked):
            return Verdict.UNKNOWN
        return Verdict.of(self.loads)

    def takes_stacked(self, label: str) -> bool:
        return matches(label, self.loads_stacked)

    def own_name(self, module: str) -> str:
        text = f"^{module}$"
        for old, new in self.renames.items():
            text = text.replace(old, new)
        return text.strip("^$")

    def fuses_shared_expert(self, config: ModelConfig) -> bool:
        if self.fuses_shared_expert_if is None:
            return False
        return all(config.get(key) == value for key, value in self.fuses_shared_expert_if.items())
