"""A fitted model in a few figures, as commands, records and views all give it."""

from collections.abc import Iterator, Mapping
from typing import Any

from dask_strata.pipelines.views.text import counted, percent


def model_summary(model: Any) -> dict[str, Any]:
    history = model.history_
    summary = {
        "features": model.n_features_in_,
        "rows": history["rows"],
        "epochs": history["epochs"],
        "stop_reason": model.stop_reason_,
        "seconds": history["seconds"],
        "warnings": history.get("warnings", []),
    }
    if not hasattr(model, "classes_"):
        errors = [p["validation_rmse"] for p in history["curve"] if "validation_rmse" in p]
        return {**summary, "validation_rmse": min(errors, default=None)}
    scores = [p["validation_accuracy"] for p in history["curve"] if "validation_accuracy" in p]
    best = max(scores, default=None)
    return {"classes": len(model.classes_), **summary, "validation_accuracy": best}


def headline(figures: Mapping[str, Any] | None, prefix: str = "") -> dict[str, str]:
    """Of a validation's `figures`, the accuracy or the RMSE as text, by its name."""
    if figures and figures.get(f"{prefix}rmse") is not None:
        return {"RMSE": f"{figures[f'{prefix}rmse']:.4g}"}
    if figures and figures.get(f"{prefix}accuracy") is not None:
        return {"accuracy": percent(figures[f"{prefix}accuracy"])}
    return {}


def model_lines(summary: Mapping[str, Any]) -> Iterator[str]:
    learnt = counted(summary["classes"], "class") if "classes" in summary else "a numeric target"
    yield (
        f"Learned {learnt} from {summary['rows']['training']:,} rows "
        f"in {summary['seconds']['total']:.1f} s "
        f"({summary['epochs']:.1f} epochs, stop reason: {summary['stop_reason']})."
    )
    for name, text in headline(summary, "validation_").items():
        yield f"Best validation {name}: {text}"
