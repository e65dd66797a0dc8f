"""One reader for each format of data file. None of them knows what a problem is."""
