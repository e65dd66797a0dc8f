"""What a worker process does. Only this part of a study imports torch."""
