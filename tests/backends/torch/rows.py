"""Spans as a kernel takes them."""

from baton.backends.torch.batch import SpanArrays
from baton.backends.torch.page_tables import PageTables


def rows_of(spans, layout, device):
    arrays, highest = SpanArrays.of(spans), max(max(span.pages) for span in spans)
    tables = PageTables([0], int(arrays.page_counts.sum()), highest + 1, device)
    tables.load(spans, arrays)
    return tables.batches(arrays, layout)[0]
