"""torch, transformers and numba leave millions of lasting objects, which each full collection would walk."""

import gc

gc.set_threshold(50_000)


def pytest_collection_finish():
    gc.freeze()


def pytest_sessionfinish():
    gc.freeze()
