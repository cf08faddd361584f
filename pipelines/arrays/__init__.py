"""Arrays of any number of axes, and xarray's objects. No module here imports xarray unasked."""
