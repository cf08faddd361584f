"""A whole model as the bytes of an ONNX file, or a refusal that says what cannot be exported."""

import json

import numpy as np

from dask_strata.columns.ragged import Floats
from dask_strata.errors import InvalidValueError, listing
from dask_strata.learning.data.features import SPARSE, TEXT
from dask_strata.learning.export import inputs, outputs
from dask_strata.learning.export.graph import Graph, check_size
from dask_strata.learning.export.network import Body
from dask_strata.learning.model.fitted import Model
from dask_strata.learning.train.state import CLASSES


def to_onnx(model: Model, q: Floats) -> bytes:
    """`q` are the shares of a regressor's quantiles."""
    _check_exportable(model)
    encoder = model.encoder
    graph = Graph(map(str, encoder.features.names))
    embeddings = Body(graph, model.snapshot).embed(inputs.encoded(graph, encoder))
    classes = np.concatenate([part.arrays[CLASSES] for part in model.snapshot.ranges])
    scores = graph.Gemm(embeddings, classes, transB=1)
    if encoder.target is None:
        outputs.classify(graph, scores, encoder.classes)
        listed = {"classes": encoder.classes.tolist()}
    else:
        outputs.regress(graph, scores, encoder.target, q)
        listed = {"quantiles": q.tolist()}
    if len(sparse := encoder.features.of_kind(SPARSE)):
        listed["sparse_features"] = sparse.tolist()
    return graph.serialised({key: json.dumps(own, default=str) for key, own in listed.items()})


def _check_exportable(model: Model) -> None:
    if len(texts := model.encoder.features.of_kind(TEXT)):
        raise InvalidValueError(
            f"The text column {listing(texts)} cannot be exported, since ONNX cannot hash terms as "
            "the model does. Fit on embeddings of the text, or without it."
        )
    if model.n_kept_rows:
        raise InvalidValueError(
            f"The model's {model.n_kept_rows:,} kept rows cannot be exported. Fit it with "
            "neighbours=False."
        )
    check_size(4 * len(model.encoder.classes) * model.embedding_width)
