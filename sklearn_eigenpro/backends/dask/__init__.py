"""The distributed backend, on ``dask.distributed``."""
