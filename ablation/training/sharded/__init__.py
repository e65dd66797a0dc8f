"""`runtime.sharding=fsdp`: a model whose decoder layers are split over a run's ranks."""
