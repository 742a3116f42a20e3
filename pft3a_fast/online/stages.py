"""The repairer and the corrector of one class count, column layout and device."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Self

import torch
from torch import Tensor

from pft3a_fast.correction import CorrectionConfig, Corrector, create_corrector
from pft3a_fast.online.repair_feedback import RepairEvidence
from pft3a_fast.online.source_profile import SourceProfile
from pft3a_fast.repair import CellRepairer, SourceRanges
from pft3a_fast.utils.tensors import add_prefix, select_section

type StageInitializer = Callable[[Stages], None]


@dataclasses.dataclass(frozen=True, slots=True)
class Stages:
    repairer: CellRepairer
    repair_evidence: RepairEvidence
    corrector: Corrector
    class_count: int
    column_names: list[str]
    device: torch.device

    @classmethod
    def create(
        cls,
        config: CorrectionConfig,
        source: SourceProfile | None,
        class_count: int,
        column_names: Sequence[str],
        device: torch.device,
    ) -> Self:
        statistics = None if source is None else source.statistics
        corrector = create_corrector(config, class_count, len(column_names), device, statistics)
        if source is None:
            ones = torch.ones(len(column_names), device="cpu")
            ranges = SourceRanges.from_column_moments(0 * ones, ones, is_assumed=True)
        else:
            ranges = source.ranges
        is_realigned = _select_realigned_columns(config.realign, column_names, ranges)
        repairer = CellRepairer(ranges, is_realigned, device)
        repair_evidence = RepairEvidence(max(class_count, 2), len(column_names))
        return cls(repairer, repair_evidence, corrector, class_count, list(column_names), device)

    def get_mutable_tensors(self) -> list[Tensor]:
        """Return the tensors that a step changes, always in place."""
        return self.repairer.get_mutable_tensors() + self.corrector.get_mutable_tensors()

    def reset(self) -> None:
        self.repairer.reset()
        self.repair_evidence.reset()
        self.corrector.reset()

    def state_dict(self) -> dict[str, Tensor]:
        repair_state = {name: value.cpu() for name, value in self.repairer.state_dict().items()}
        return {
            **add_prefix("repair", repair_state),
            **add_prefix("repair.evidence", self.repair_evidence.state_dict()),
            **add_prefix("correction", self.corrector.state_dict()),
        }

    def load_state_dict(self, entries: Mapping[str, Tensor]) -> None:
        """Load every stage or raise."""
        repair_state = {name: value for name, value in select_section(entries, "repair").items() if "." not in name}
        evidence_state = select_section(entries, "repair.evidence")
        self.repairer.check_state(repair_state)
        self.repair_evidence.check_state(evidence_state)
        self.corrector.load_state_dict(select_section(entries, "correction"))
        self.repairer.load_state_dict(repair_state)
        self.repair_evidence.load_state_dict(evidence_state)


def _select_realigned_columns(
    realign: bool | tuple[str | int, ...], column_names: Sequence[str], ranges: SourceRanges
) -> Tensor:
    """Return bool [c] for the `realign` option."""
    if isinstance(realign, bool):
        return ranges.can_realign & realign
    indices = {name: index for index, name in enumerate(column_names)} | {i: i for i in range(len(column_names))}
    is_realigned = torch.zeros_like(ranges.can_realign)
    for column in realign:
        if column not in indices:
            raise ValueError(
                f"realign must list indices below {len(column_names)} or names such as {list(column_names[:5])}, "
                f"got {column!r}"
            )
        if not ranges.can_realign[indices[column]]:
            raise ValueError(f"realign must list measurements, got {column!r}, which is a code, a flag or a constant")
        is_realigned[indices[column]] = True
    return is_realigned
