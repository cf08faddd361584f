"""The part of `one_row.py` that needs only ONNX Runtime: python benchmarks/served.py FOLDER"""

import sys
import time
from functools import partial

import numpy as np


def milliseconds(predict, rows):
    times = []
    for row in rows:
        started = time.perf_counter()
        predict(row)
        times.append(time.perf_counter() - started)
    return 1000 * np.median(times)


def main(folder):
    started = time.perf_counter()
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(f"{folder}/model.onnx", options)
    ready = time.perf_counter() - started
    columns = {
        name: values.astype(object) if values.dtype.kind == "U" else values
        for name, values in np.load(f"{folder}/rows.npz").items()
    }
    wanted = np.load(f"{folder}/wanted.npy")
    (found,) = session.run(["probabilities" if wanted.ndim == 2 else "prediction"], columns)
    apart = np.abs(found - wanted).max() / (1 if wanted.ndim == 2 else wanted.std())
    rows = [{name: values[i : i + 1] for name, values in columns.items()} for i in range(300)]
    one = milliseconds(partial(session.run, None), rows)
    print(f"{one:.3f} ms, within {apart:.0e} of ours, ready in {ready:.2f} s")


if __name__ == "__main__":
    main(sys.argv[1])
