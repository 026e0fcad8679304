"""One taskflow flow for each operation. The ledger is their durable state.

`steps` and `copying` hold what they share with `reconcile`, and don't import taskflow.
"""
