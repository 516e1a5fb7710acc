"""The kernel `run_tasks`, and the stages that it runs. `W` is a `WeightLayout`, and `E` an `EigenLayout`."""
