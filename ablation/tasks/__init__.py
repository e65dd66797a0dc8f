"""Problems and their train, dev and held-out splits."""
