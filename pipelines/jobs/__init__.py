"""Scheduled jobs: incremental runs whose output is published whole or not at all.

## What a run reads

A file is new, changed or deleted by its full path, size and modification time. If no file and no
stage has changed, the run starts no cluster, writes nothing and exits with 0.

A *batch* is the files of one hive partition that one run read, or one file outside such folders. A
run that brings over 100 partitions, or fewer of over 100 columns, joins neighbours, but never
across values of `per` or of the window's key. New files are read once, and merged into the stored
sketch and index, so a night costs little more in its third year. A sketch cannot forget rows, so
when a file changes or is deleted, the other files of its batch are read again. Every file is read
again after a change to `reader`, `columns`, `label`, `weights`, `keep`, the `sketch` stage, the
`train` stage's `task`, `per`, or the ignored columns.

A file that is empty or cannot be read, or a column whose type does not fit the earlier files, fails
the run with exit code 2, or with `action: quarantine` is held back.

## The output folder

On a disk:

- A run builds a whole version and then replaces the link `current`. The version before stays, so a
  reader that resolved the link before a run can finish.
- The next run removes the remains of a failed one, and nothing that a job did not write.
- Unchanged files are hard links. A removed version's codes stay hidden in `batches/` for one more
  run. A batch that is missing from there is read again.
- Rows of `codes/` are in the order of the index.
- The lock ends with its process, so it is never stale.

In an object store there is no lock, and a conditional write decides between two runs. A run that
cannot tell whether that write arrived says so, and is safe to repeat. The run's own process needs
room in `TMPDIR` for the sketches and the model.

## The report

`report.html` is one file with no scripts: what is held back; the breaches, each drawn from its own
file beside the earlier ones; the earlier and the new files side by side; each column's distance in
the recent files; what was not checked; and the training curves. It draws the 24 columns that
drifted most. A far value such as -9999 is left off the scale, and named below its chart.
"""
