"""The closing lines of an export."""

from collections.abc import Sequence

from rich import filesize

from controller.jobs.export.proof import Proof
from controller.jobs.export.runtime import TensorInfo
from controller.support.messages import describe_metrics

_ITEMS_SHOWN = 8


def lines(proof: Proof, size: int, note_path: str) -> list[str]:
    """Returns a line for each thing that was measured, with its label."""
    rows = {"Size": filesize.decimal(size)}
    if proof.quantised:
        rows["Size"] += f", with {proof.quantised} in 8 bits"
    if proof.scores is None:
        rows["Export"] = f"not scored, since {proof.why_unscored}"
    else:
        rows["Export"] = _scores(proof.split, proof.scores)
    if proof.checkpoint_scores is not None:
        rows["Checkpoint"] = _scores(proof.split, proof.checkpoint_scores)
    if proof.largest_difference is not None:
        rows["Difference"] = (
            f"at most {proof.largest_difference:.2g} in any output, for {proof.examples:,} examples"
        )
    if proof.latency_ms is not None:
        rows["Latency"] = f"{proof.latency_ms:.3g} ms for one example, in {proof.runtime}"
    rows["Inputs"] = _listed([_tensor(info) for info in proof.inputs])
    rows["Outputs"] = _listed([_tensor(info) for info in proof.outputs])
    rows["Classes"] = _listed([repr(name) for name in proof.class_names or ()])
    rows["Note"] = note_path
    return [f"  {label:<11}{text}" for label, text in rows.items() if text]


def _scores(split: str, scores: dict[str, float]) -> str:
    return describe_metrics({f"{split}/{name}": value for name, value in scores.items()})


def _tensor(info: TensorInfo) -> str:
    return f"{info.name} {info.dtype}{info.shape or ''}"


def _listed(items: Sequence[str]) -> str:
    shown = ", ".join(items[:_ITEMS_SHOWN])
    hidden = len(items) - _ITEMS_SHOWN
    return f"{shown} and {hidden:,} more" if hidden > 0 else shown
