"""The error of an estimator that is used before it is fitted."""

from sklearn import exceptions

from dask_strata.errors import StrataError


class NotFittedError(StrataError, exceptions.NotFittedError):  # type: ignore[misc]
    pass


def check_fitted(estimator: object) -> None:
    if not hasattr(estimator, "n_features_in_"):
        raise NotFittedError(f"This {type(estimator).__name__} is not fitted yet. Call fit first.")
