"""A task of sentences as a task of their embeddings, by a small public model."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

MODEL = "Xenova/all-MiniLM-L6-v2"


def embedded(task, folder):
    """Returns `folder`, having written there any part of `task` that it lacks."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("test.parquet", "train.parquet"):
        if not (folder / name).exists():
            table = pq.read_table(task / name)
            vectors = pa.array(list(embeddings(table["text"].to_pylist())))
            pq.write_table(pa.table({"vector": vectors, "label": table["label"]}), folder / "new")
            (folder / "new").rename(folder / name)
    return folder


def embeddings(sentences):
    """The mean of each sentence's tokens, at length 1, as sentence-transformers gives it."""
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.padding = None
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"), options)
    tokens = [each.ids for each in tokenizer.compile().encode_batch(sentences)]
    lengths, found = np.array([*map(len, tokens)]), np.empty((len(tokens), 384), np.float32)
    # Sentences of one length need no padding.
    for length in np.unique(lengths):
        alike = np.flatnonzero(lengths == length)
        for rows in np.array_split(alike, len(alike) // 64 + 1):
            ids = np.array([tokens[i] for i in rows])
            inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
            found[rows] = session.run(None, inputs)[0].mean(1)
    return found / np.linalg.norm(found, axis=1, keepdims=True)
