"""D3 in the supervised stages: it schedules rows, or orders whole batches."""
