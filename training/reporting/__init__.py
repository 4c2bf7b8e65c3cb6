"""What a run shows of itself: progress, times, intervals, trackers and the report."""
