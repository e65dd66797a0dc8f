"""What jobs are expected to cost, what each is granted, and the clock that a run keeps."""
