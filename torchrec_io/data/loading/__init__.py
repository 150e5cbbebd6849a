"""Running a dataset: plans, jobs, threads and workers, and the `Loader` that drives them."""
