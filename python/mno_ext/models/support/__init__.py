"""What a model has seen, and the judging of new samples; docs/support.md explains it.

`training.support` measures these records.
"""
