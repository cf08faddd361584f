# Keep quantiles and bin codes up to date, and stop if the new files look unlike the old.
#
#   dask-strata demo                              # writes strata-demo/places
#   dask-strata run pipelines/nightly-bins.yaml
#
# Paths are relative to this file. See docs/jobs.md.
sources: ../strata-demo/places/train
output: ../strata-demo/nightly-bins
keep: [region]

stages:
  sketch:
    eps: 0.001
  drift:
    limits: auto
  bin:
    n_bins: 64
