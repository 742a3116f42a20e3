"""Converts what release 0.2.0 saved of its correction: the source's moments, and a corrector's state."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from pft3a_fast.correction import Corrector, ShiftCorrector, SourceStatistics
from pft3a_fast.correction.calibration import fit_calibration
from pft3a_fast.correction.mixture import compute_class_weights, describe_scores
from pft3a_fast.correction.protocol import COUNTER_NAMES

_STANDARDIZED_ROW_COUNT = 2048
_CODE_KIND = 0
_REPAIR_FIELDS = ("broken", "gain", "offset", "repairing")


def convert_source(tensors: Mapping[str, Tensor], prior: Sequence[float] | None = None) -> SourceStatistics:
    """Return the statistics for the tensors of a `SourceMoments`. Tensors in the current format pass through.

    Release 0.2.0 kept no source labels and no order of the rows. `prior` is the adapter's `source_prior`.
    """
    if "centre" not in tensors:
        return SourceStatistics.from_tensors(tensors)
    old = {name: tensor.cpu().double() for name, tensor in tensors.items()}
    if "logits" not in old:
        variance = old["numeric"] * old["unit"] ** 2
        return SourceStatistics.from_column_moments(old["centre"], variance, _STANDARDIZED_ROW_COUNT)

    logits = old["logits"]
    class_count = logits.shape[1]
    column_count = len(old["centre"])
    calibration = fit_calibration(logits, None, prior)
    probabilities = calibration.compute_probabilities(logits)
    averaging, _ = compute_class_weights(probabilities, None)
    shares = probabilities.mean(0)

    missing_rate = old["absent"][None]
    mean = torch.cat([old["mean"][:-class_count].view(2, column_count), missing_rate])
    variance = torch.cat([old["variance"][:-class_count].view(2, column_count), missing_rate * (1 - missing_rate)])
    class_offsets = torch.nn.functional.pad(old["class_moments"].view(class_count, 2, column_count), (0, 0, 0, 1))
    class_offsets = class_offsets - torch.tensordot(shares, class_offsets, 1)  # the prior may have moved the shares
    # The classes' own variances were not kept, so each gets the pooled one.
    pooled_variance = variance.sum() - shares @ class_offsets.square().sum((1, 2))
    converted = {
        "row_count": old["rows"],
        "tie_rate": old["ties"],
        "has_labels": logits.new_zeros(()),
        "center": old["centre"],
        "scale": old["unit"],
        "is_numeric": old["kind"] != _CODE_KIND,
        "column_mean": mean,
        "column_variance": variance,
        "column_class_means": mean + class_offsets,
        "column_tolerances": logits.new_zeros(2, 3, column_count),
        "probability_tolerances": logits.new_zeros(2, class_count),
        "class_row_counts": old["rows"] * shares + 1,
        "class_variances": pooled_variance.clamp_min(0).repeat(class_count),
    }
    return SourceStatistics.from_tensors(converted | describe_scores(calibration, probabilities, averaging))


def load_corrector_state(corrector: Corrector, entries: Mapping[str, Tensor]) -> None:
    """Start `corrector` from a state's `correction.*` entries, given without that prefix.

    The paper's rule continues as it was. The default rule keeps its correction until the next step, which starts a new
    window; it also keeps its counters and its labelled rows. The repair's entries are ignored.
    """
    if not isinstance(corrector, ShiftCorrector):
        corrector.load_state_dict({name: value for name, value in entries.items() if name not in _REPAIR_FIELDS})
        return
    try:
        counters = {name: entries[name] for name in (*COUNTER_NAMES, "clock")}
        labels = {name: entries[name] for name in ("label_classes", "label_clocks", "label_scores", "label_totals")}
        labels["label_unfair"] = entries["label_unfair"]
        labels["label_logits"] = entries["label_logits"][:, int(entries["repairing"])]
        corrections = {"correction": entries["correction"], "unsupervised_correction": entries["unlabelled"]}
    except KeyError as error:
        raise ValueError(f"the correction's state must have the entry {error}, got none") from error
    labels["label_predictions"] = labels["label_classes"].new_full((len(labels["label_classes"]), 2), -1)
    corrector.reset()
    corrector.load_state_dict(corrector.state_dict() | counters | labels | corrections)
    state = corrector.state.copy_to("cpu")
    corrector.labels.fit_labels(state)
    state.unsupervised_correction.copy_(state.correction)
    corrector.state.flat.copy_(state.flat)
