"""`ShardedClassifier`: a network whose classes are shared out among the workers."""

import sys
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from sklearn.base import ClassifierMixin

from dask_strata import checks, storage
from dask_strata.errors import InvalidValueError
from dask_strata.graphs import prediction
from dask_strata.learning.data import vocabulary
from dask_strata.learning.data.labels import ClassWeight, weighted_labels
from dask_strata.learning.model.fitted import Model, top_k_of
from dask_strata.pipelines.dataset import is_lazy
from dask_strata.pipelines.estimators.sharded import ShardedEstimator, check_evaluated


class ShardedClassifier(ClassifierMixin, ShardedEstimator):  # type: ignore[misc]
    """A neural classifier for tables of any length, with up to millions of classes.

    With a Dask client it trains on the workers, each of which holds one shard of the classes.
    Without one it trains in the calling process.

    Parameters
    ----------
    time_limit : float or None, default 60
        Seconds for all of `fit`, reading included. None sets no limit.
    max_epochs : int or None, default None
        The most passes over the rows. By default 100, or 20 with no validation rows, and reaching
        those counts as converged.
    n_shards : int or None, default None
        Worker ranks, up to 1,024. By default one for each worker. More than that share workers.
    class_sample_rate : float or "auto", default "auto"
        The share of the classes that a step scores besides the batch's own. 1 is the exact softmax.
        "auto" samples above 1,024 classes, or 16,384 on a GPU. The training loss and accuracy are
        then among the sample. Validation, evaluation and prediction are always exact.
    checkpoint_dir : path or None, default None
        A folder or URL that the client and all workers reach. A fit that was cut off resumes from
        it, and a large model stays in it.
    random_state : int or None, default 0
        With `time_limit=None`, the same partitions, shards and threads give the same model on a
        CPU.
    text_columns : name, list of names or None, default None
        Columns to read as words and pieces of words. Other text is read as categories.
    class_weight : "balanced" or dict or None, default None
        What each class's rows are weighted by in `fit`, as in scikit-learn. "balanced" gives every
        class the same total weight. A class that a dict does not name has 1. Validation rows are
        weighted too, and the probabilities shift. `evaluate` ignores it.
    neighbours : bool, default False
        Whether the model may keep up to 500,000 training rows for a vote of neighbours. It does so
        only if that helps the validation rows. Whoever has such a model can read those rows back.
    warm_start : bool, default False
        Whether `fit` goes on from the model that this estimator has, fitted or loaded.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels, sorted.
    stop_reason_ : str
        "time_limit", "max_epochs" or "converged".
    history_ : dict
        What the fit reported, as plain JSON. Its keys are under History.
    n_features_in_ : int
        The number of features.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Set only if all the features' names are text.

    History
    -------
    - `curve`: A record for each validation: `step`, `epoch`, `seconds`, `learning_rate`, `loss`,
      `accuracy`, and each metric as `validation_<name>`. `validation_skill` is the share of a
      guess's log loss that the model saves.
    - `seconds`: Where the time went: `start`, `sketch`, `scatter`, `train`, `recover`, `collect`
      and `total`.
    - `rows`: How many were `read`, `unlabelled`, used for `training` and `validation`, and `kept`
      in the model.
    - `share_read`, `steps`, `epochs`: How far the fit got.
    - `share_unlearnt`: The share of the rows whose classes a sample may lack.
    - `guess`, `warnings`: The `accuracy` and `loss` of a model that ignores the features; and the
      warnings given.
    - `sampled_guess`: If steps score a sample of the classes, about what `guess` comes to among
      those. The training figures are judged by it.
    - `shards`: Each rank's `worker`, range of `classes` and `rows`.
    - `restarts`, `resumed_from`: The workers `lost` and the `step` resumed from, for each restart;
      and the step found in `checkpoint_dir`.

    Each Dask event of the topic `strata` has a `stage` (`sketch`, `scatter`, `train`, `recover` or
    `done`), the `fit`'s id, `elapsed` and `seconds_left`. Those of training add `step`, `epoch`,
    `loss`, `accuracy`, `validation`, `rows_per_second`, `epoch_seconds` and `shards`.

    Ensembles
    ---------
    With fewer than 50,000 rows and at most 1,024 classes, a step is too short to share. Each worker
    rank then gets all the rows and trains a network of its own, and the model is the mean of their
    scores. It has a member for each rank, up to 8, and as many as fit in 128 MiB of class and table
    weights. Prediction takes longer with each member, so give `n_shards=1` for the quickest model.

    Ranks share one network on a GPU, when `strata.batch_size` is set, and when the encoded rows
    exceed 32 MiB. A fit that loses a worker goes on with fewer members.

    Kept rows
    ---------
    With `neighbours=True`, the 16 nearest training rows vote, and the vote is added to the
    network's scores. Validation rows choose how nearness is measured and how much the vote counts.
    A kept row has its label, its weight, and either its embedding or its rank in up to five numeric
    columns, from which its values follow closely. They add at most 14 MB, and
    `history_["rows"]["kept"]` counts them. None are kept with fewer than 200 validation rows or
    more than 16,384 classes, or when the trial would take over a tenth of the time. The figures in
    `history_["curve"]` are without the vote, except `vote_skill` in the last record, which is
    `validation_skill` with it.

    scikit-learn
    ------------
    It passes the estimator checks, except these:

    - `sample_weight_equivalence_on_dense_data`, `…_on_sparse_data`: Training draws random batches,
      so a weight of 2 is like a repeated row only on average.
    - `classifiers_regression_target`, `supervised_y_no_nan`: Labels may be of any type, fractions
      and infinity included, and NaN marks a row with no label.
    - `supervised_y_2d`: Labels in an array of one column are accepted without a warning.
    - `fit1d`: Data of one dimension is one feature.
    - `complex_data`, `estimators_empty_data_messages`: Both are refused, in our own words.

    See Also
    --------
    open_dataset : Choose the files and columns to learn from.
    shard_index : Split class numbers among shards, for a training loop of your own.

    Examples
    --------
    >>> import pandas as pd
    >>> from dask_strata import ShardedClassifier
    >>> data = pd.DataFrame({"legs": [2, 4] * 32, "kind": ["hen", "cow"] * 32})
    >>> model = ShardedClassifier(max_epochs=3).fit(data, "kind")
    >>> model.score(data, "kind")
    1.0
    """

    def __init__(
        self,
        *,
        time_limit: float | None = 60,
        max_epochs: int | None = None,
        n_shards: int | None = None,
        class_sample_rate: float | Literal["auto"] = "auto",
        checkpoint_dir: storage.PathLike | None = None,
        random_state: int | None = 0,
        text_columns: Hashable | Iterable[Hashable] | None = None,
        class_weight: ClassWeight = None,
        neighbours: bool = False,
        warm_start: bool = False,
    ) -> None:
        self.time_limit = time_limit
        self.max_epochs = max_epochs
        self.n_shards = n_shards
        self.class_sample_rate = class_sample_rate
        self.checkpoint_dir = checkpoint_dir
        self.random_state = random_state
        self.text_columns = text_columns
        self.class_weight = class_weight
        self.neighbours = neighbours
        self.warm_start = warm_start

    def fit(
        self,
        data: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        validation: Any = None,
        groups: Any = None,
    ) -> Self:
        """Train a new model, or with `warm_start` train this one further.

        Parameters
        ----------
        data
            Anything that `open_dataset` takes. Every other column is a feature. Rows may be in any
            order, sorted by class included, and partitions may be empty or uneven.
        y
            A column's name, or one value for each row, matched by position. Labels may be of any
            type, and come back as given. Every class is kept, even with one row. Rows with no label
            are left out, with a warning.
        sample_weight
            Likewise. Weights must be finite and not negative, at any scale whose sum is finite too.
            Rows of weight 0 are left out.
        validation
            What decides when to stop and which model to keep: a share of the rows, data with the
            label's column, `(data, y)` or `(data, y, sample_weight)`. Every class keeps a training
            row, and 0 holds nothing out. None chooses a share that falls as the data grows, from
            the classes that can spare rows, and none under 500 rows.
        groups
            A column's name, or one value for each row. A share for validation is then made of whole
            groups, at least one. That column is no feature, and rows with no group count as one.
            Each class keeps a group for training, and if that leaves none to hold out, `fit` warns.

        Features
        --------
        - Numbers, booleans, timestamps, dates and durations become ranks from a sketch. Missing
          values get a marker.
        - Among five such columns or fewer, two may be a map of 16 classes or more, as latitude and
          longitude are: a row's nearest neighbour on it usually has its class. They then also get
          learnt grids of up to 2 MB, in their own units if their ranges are alike.
        - Text and categorical values in five rows or more get embeddings, up to 16,384 a column.
          The rest are pooled with unseen values.
        - Of `text_columns`, the first 10,000 characters of a text are put in lower case and cut
          into terms: words, pairs of words, and pieces of 2 to 5 characters, which also serve
          misspellings and languages without spaces. scikit-learn's `HashingVectorizer` cuts and
          hashes them. The model learns up to 65,536 terms a column, each from five rows or more,
          weighted by TF-IDF. A missing text is an empty one, and a value that is not text is an
          error.
        - Of a sparse matrix, only stored entries are read. Each is divided by the geometric mean of
          all non-zeros, or by what is within four times its own feature's, and passed through
          `arcsinh`.
        - A column of lists or arrays of numbers, all of one length up to 4,096, is one feature: a
          vector. Each element is standardised, and held within 16 standard deviations. A missing
          element counts as its mean, and the model is told what share is missing. An empty list is
          a missing vector, and any other length is an error that names its file.
        - Other nested columns, and complex ones, are refused by name.
        - Columns of Python objects that hold numbers count as numbers in a pandas frame, and as
          categories in a Dask frame. Dask turns all Python objects into text, labels too, unless
          its setting `dataframe.convert-string` is false.

        Time
        ----
        The learning rate falls to zero as the time runs out, so less than an epoch still gives a
        model.

        - Fresh workers take a few seconds to import PyTorch.
        - If reading everything would take more than about half of the time, `fit` warns and trains
          on a sample of the partitions. It looks at all their labels first, reads partitions that
          cover every class, and spreads the rest of the sample evenly. Where classes with over 1%
          of the rows would go unlearnt, it raises a `TimeoutError`.
        - Where even the labels take too long, as in large CSV files, that share is estimated from
          those that were read. This needs classes that are mixed among the partitions, so files
          sorted by class get the `TimeoutError`.
        - A limit too short for one step is a `TimeoutError` too. Each names a longer limit.
        - Under a time limit, partitions are read in a few waves. Persist a Dask collection whose
          partitions share costly work, such as a shuffle, or each wave repeats it.
        - The first wave, one partition a thread, is always read whole. Dense data also costs up to
          a millisecond and 25 kB of model a numeric column, which matters from thousands of
          columns.
        - Listing the files and reading their footers count towards the limit, but are not cut short
          by it.

        Threads
        -------
        A worker rank uses at most its share of its worker's threads, and a small fit uses one.
        Without a client, and in prediction, PyTorch's own count (`torch.set_num_threads`,
        `OMP_NUM_THREADS`) is a limit too. Within those limits they use only the cores that other
        work leaves free, because on a shared core several threads are far slower than one. Your
        thread settings stay as they were.

        The number of threads changes how sums are rounded. So with `time_limit=None` a fit starts
        with all of its threads, and gives some up only when the cores have been busy for two
        seconds. For a model that repeats exactly under any load, give each rank one thread.

        Failures
        --------
        - A worker dies: The fit goes on with the workers that remain, from its last checkpoint and
          by the same deadline. The rows are scattered again. The fourth loss with no new checkpoint
          is an error.
        - A rank raises, or the loss is not finite: The other ranks stop, and `fit` raises that
          error.
        - Ranks stand still past the deadline: `fit` returns the best model of the last checkpoint.
        - Ctrl-C, or the client dies: Every rank stops, and the cluster is free for the next fit.
        - The scheduler is lost: `fit` raises a `ConnectionError` that says so.
        - Two fits at once: They share the workers. Fits that use NCCL take turns.

        `fit` blocks, so under an asynchronous client call
        `await asyncio.to_thread(model.fit, data, y)`.

        Warm starts
        -----------
        With `warm_start=True` and a model, the features are the model's, matched as in `predict`,
        and their encoding and the network's sizes stay. New classes and categories are added. New
        terms of a text are not, and a number beyond the first fit's range counts as its end. So a
        numeric column that was constant or empty stays unused.

        With up to 1,024 classes, the network also learns the earlier model's probabilities, on the
        rows that it got right. For classes that the rows lack, or that have become scarce, each
        worker rank makes up rows, has the earlier model label them, and trains on those too. They
        count in `epochs` and in the training figures. An absent class that gets none is left out
        of the loss, as are all those of a model with over 32,768 or so. So a class that has truly
        become rare is predicted too often.

        In a smaller model, a class counts as renamed or merged, and fades, if the earlier model is
        sure of it for most of the rows that it gives it, at least 8, and they have other labels. A
        new class that looks just like an absent one does that too, unless you add some old rows.
        The new name of a class that was always in doubt passes for a new class: fit afresh then.

        Rows that the earlier model kept are dropped, and `neighbours` keeps new ones only if they
        cover every class. A regressor relies on the sample of old rows alone.

        Resuming
        --------
        The same fit resumes from `checkpoint_dir` in any process and on any number of workers. It
        holds out the same rows for validation, also with `random_state=None`. While the folder
        holds an unfinished fit, one with other features, rows, classes, largest weight,
        `random_state`, `groups`, `class_weight`, warm start or share for `validation` is refused.
        So are other partitions, or another order of the labels in them, if a share is held out.
        Validation data of your own is not compared. A fit that ends leaves its model in the folder,
        in place of its checkpoints and of any earlier model. Give each running fit a folder of its
        own, and `save` to another.

        Signs of a useless model
        ------------------------
        These warnings stay in `history_["warnings"]`. Commands print them, and a job's record and
        report keep them.

        - No better than guessing: On the validation rows, neither loss nor accuracy beats a model
          that knows only how common each label is, by more than chance would. With no validation
          rows, the training rows are judged.
        - Barely trained: The time limit left fewer than 50 steps. It says where the time went.
        - The label looks like an amount: It has 30 or more distinct numbers, and more than one for
          every 100 rows (5 rows for whole floats, 2 for integers).
        - A column looks like free text: It is not in `text_columns`, and holds several words a
          value, mostly in rare values. `history_["free_text"]` lists such columns.

        See Also
        --------
        evaluate : Measure the model on other rows.

        Examples
        --------
        >>> import pandas as pd
        >>> from dask_strata import ShardedClassifier
        >>> data = pd.DataFrame({"legs": [2, 4] * 32, "kind": ["hen", "cow"] * 32})
        >>> model = ShardedClassifier(max_epochs=3).fit(data, "kind")
        >>> model.classes_.tolist(), model.stop_reason_
        (['cow', 'hen'], 'max_epochs')
        """
        return self._fit(data, y, sample_weight, validation, groups)

    def predict(self, data: Any) -> Any:
        """The likeliest label of each row.

        Data in memory gives an array. Lazy data gives a Dask Series with the data's index, or a
        Dask array for a Dask array.

        Results have one row for each row of the input, in its order, and are on the host. Columns
        are matched by name, and others are ignored. A feature that the data lacks is an error,
        unless some of the fitted files lacked it too, or it is a gene of a panel. So are numbers or
        dates in a column that was fitted as text, and the reverse, labels included. A warning says
        if a panel has under half of the model's genes, or many that differ from them only in letter
        case or surrounding spaces.

        A dict is one row, and a list of dicts several. There an absent key is a missing value.

        With no client, a dict, frame or array of one row is scored at once in the calling thread,
        which is several times faster. That takes features that are all numbers, categories or
        vectors; times, text columns and sparse rows go the usual way.

        See Also
        --------
        predict_top_k : The runners-up too, with probabilities.

        Examples
        --------
        >>> import pandas as pd
        >>> from dask_strata import ShardedClassifier
        >>> data = pd.DataFrame({"legs": [2, 4] * 32, "kind": ["hen", "cow"] * 32})
        >>> model = ShardedClassifier(max_epochs=3).fit(data, "kind")
        >>> model.predict(pd.DataFrame({"legs": [4, 2]})).tolist()
        ['cow', 'hen']
        """
        if one := self._one_row(data):
            return top_k_of(self._model, *one, 1)[0][:, 0]
        rows = self._matched(data)
        return prediction.labels(self._model, rows.feed, rows.layout, lazy=is_lazy(data))

    def predict_proba(self, data: Any) -> Any:
        """Rows x `classes_`, as a NumPy or Dask array. A result that cannot fit is refused.

        See Also
        --------
        predict_top_k : Only the likeliest classes, which fits at any class count.

        Examples
        --------
        >>> import pandas as pd
        >>> from dask_strata import ShardedClassifier
        >>> data = pd.DataFrame({"legs": [2, 4] * 32, "kind": ["hen", "cow"] * 32})
        >>> model = ShardedClassifier(max_epochs=3).fit(data, "kind")
        >>> model.predict_proba(data[:3]).argmax(axis=1).tolist()
        [1, 0, 1]
        """
        if one := self._one_row(data):
            return one[0].probabilities(one[1])
        rows = self._matched(data)
        return prediction.probabilities(self._model, rows.feed, rows.layout, lazy=is_lazy(data))

    def predict_top_k(self, data: Any, k: int = 5) -> tuple[Any, Any]:
        """The `k` likeliest labels, best first, and their probabilities: two arrays, rows x k.

        With fewer than `k` classes, there is a column for each class.

        See Also
        --------
        predict_proba : The probabilities of all classes.

        Examples
        --------
        >>> import pandas as pd
        >>> from dask_strata import ShardedClassifier
        >>> data = pd.DataFrame({"legs": [2, 4] * 32, "kind": ["hen", "cow"] * 32})
        >>> model = ShardedClassifier(max_epochs=3).fit(data, "kind")
        >>> labels, probabilities = model.predict_top_k(data[:1], k=2)
        >>> labels.tolist(), probabilities.shape
        ([['hen', 'cow']], (1, 2))
        """
        if one := self._one_row(data):
            return top_k_of(self._model, *one, self._checked_k(k))
        rows = self._matched(data)
        k = self._checked_k(k)
        return prediction.top_k(self._model, rows.feed, rows.layout, k, lazy=is_lazy(data))

    def evaluate(self, data: Any, y: Any, sample_weight: Any = None) -> dict[str, float]:
        """`accuracy`, `top_5_accuracy`, `log_loss`, `balanced_accuracy` and `macro_f1`.

        A model of two classes adds `roc_auc` and `average_precision`, with `classes_[1]` as the
        positive one. Rows of a class that was not fitted count as errors. Rows with no label are
        left out.

        It runs at once, and the metrics are scikit-learn's, with log loss clipped as for float32.
        AUC and average precision are exact to 262,144 distinct scores. Past that, rows count as
        tied if their log-odds fall in the same step of 1/4096. The AUC is then off by at most half
        the share of positive-negative pairs that are so tied, which is under 0.0001 if the log-odds
        of either class are spread evenly over a range of 2 or more.

        See Also
        --------
        evaluate_classes : Figures for each class.
        score : The accuracy alone.

        Examples
        --------
        >>> import pandas as pd
        >>> from dask_strata import ShardedClassifier
        >>> data = pd.DataFrame({"legs": [2, 4] * 32, "kind": ["hen", "cow"] * 32})
        >>> model = ShardedClassifier(max_epochs=3).fit(data, "kind")
        >>> model.evaluate(data, "kind")["macro_f1"]
        1.0
        """
        rows = self._labelled(data, y, sample_weight)
        found, read, unlabelled = prediction.class_metrics(self._model, rows.feed, rows.layout)
        check_evaluated(found.weight, read, unlabelled)
        return found.metrics()

    def evaluate_classes(self, data: Any, y: Any, sample_weight: Any = None) -> pd.DataFrame:
        """`precision`, `recall`, `f1` and `support` of each class that is a label or a prediction.

        As in scikit-learn, `support` is a class's weight, and a share of nothing is 0.

        See Also
        --------
        evaluate : Figures over all classes.

        Examples
        --------
        >>> import pandas as pd
        >>> from dask_strata import ShardedClassifier
        >>> data = pd.DataFrame({"legs": [2, 4] * 32, "kind": ["hen", "cow"] * 32})
        >>> model = ShardedClassifier(max_epochs=3).fit(data, "kind")
        >>> model.evaluate_classes(data, "kind").loc["hen"].tolist()
        [1.0, 1.0, 1.0, 32.0]
        """
        rows = self._labelled(data, y, sample_weight)
        found, read, unlabelled = prediction.class_metrics(self._model, rows.feed, rows.layout)
        check_evaluated(found.weight, read, unlabelled)
        frame = found.by_class(self._model.encoder.classes)
        return frame.astype({"support": "int64"}) if sample_weight is None else frame

    def score(self, data: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy, as `evaluate` gives it."""
        return self.evaluate(data, y, sample_weight)["accuracy"]

    def to_onnx(self, path: storage.PathLike) -> None:
        """Write the model to an `.onnx` file, which ONNX Runtime alone can serve.

        It needs the `onnx` extra. An earlier file is replaced, whole or not at all. The outputs are
        `label`, and `probabilities` in the order of `classes_`, which the file's metadata lists as
        JSON under `classes`. Labels other than numbers and booleans come as text.

        Inputs
        ------
        The graph has an input for each feature, by its name as text, and encodes them itself.

        - A number or boolean is a double for each row. NaN is missing.
        - A time is a double too, in seconds: since 1970 in UTC for timestamps and dates, and since
          midnight for times of day. A timestamp without a zone counts as UTC.
        - A category is a double if it was a number or boolean, and otherwise a string, as `str`
          prints it. So are integers from 2⁵³ on. Each of "", "None", "nan" and "<NA>" is missing,
          unless it is one of the column's categories.
        - A vector is rows x its length, of doubles. A missing one is all NaN.
        - Sparse features are one input, `sparse`: rows x features, of doubles, in the order of the
          metadata's `sparse_features`.

        Refused are `text_columns`, kept rows, a model of over 2 GiB, a feature that has an
        output's name, and one whose values doubles cannot tell apart. The graph uses operator sets
        18 and `ai.onnx.ml` 4.

        See Also
        --------
        save : Store the model for this library, which cannot load an ONNX file.
        """
        self._export(path, np.empty(0))

    def _checked_class_weight(self) -> ClassWeight:
        given = self.class_weight
        if isinstance(given, Mapping):
            return {
                label: checks.number(f"class_weight[{label!r}]", weight, 0, sys.float_info.max)
                for label, weight in given.items()
            }
        if given is not None and not (isinstance(given, str) and given == "balanced"):
            raise InvalidValueError(
                f"class_weight must be 'balanced', a dict by label or None, not {given!r}."
            )
        return given

    def _meta(self, model: Model, stop_reason: str, history: dict[str, Any]) -> dict[str, Any]:
        meta = super()._meta(model, stop_reason, history)
        if isinstance(given := self._checked_class_weight(), Mapping):
            # JSON cannot hold every label, so classes go by their numbers.
            classes = model.encoder.classes
            numbers = vocabulary.look_up(classes, weighted_labels(given, classes)).tolist()
            pairs = zip(numbers, given.values(), strict=True)
            meta["parameters"]["class_weight"] = [[i, weight] for i, weight in pairs if i >= 0]
        return meta

    @classmethod
    def _restored(cls, model: Model, meta: dict[str, Any]) -> Self:
        loaded = super()._restored(model, meta)
        if isinstance(pairs := meta["parameters"].get("class_weight"), list):
            labels = model.encoder.classes.tolist()
            loaded.class_weight = {labels[i]: weight for i, weight in pairs}
        return loaded

    def _adopt(self, model: Model, stop_reason: str, history: dict[str, Any]) -> None:
        super()._adopt(model, stop_reason, history)
        self.classes_ = model.encoder.classes.to_numpy(copy=True)

    def _checked_k(self, k: int) -> int:
        return min(checks.whole_number("k", k, 1, 2**31), len(self.classes_))


def prediction_frame(
    model: ShardedClassifier,
    data: Any,
    *,
    keep: Iterable[Hashable] = (),
    k: int = 1,
    embed: bool = False,
) -> Any:
    """A Dask frame of the columns `keep`, `prediction` and `probability`, from a single read.

    The runners-up follow as `prediction_2`, `probability_2` and so on, and then, with `embed`,
    `embedding_0` and so on.
    """
    rows, kept = model._keeping(data, keep)
    k = model._checked_k(k)
    return prediction.label_frame(model._model, rows.feed, rows.layout, kept, k, embed)
