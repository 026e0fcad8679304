"""One module for each operation: its checks, its taskflow flow, and how `reconcile` resumes it.

The ledger is their only durable state. `manager/wiring.py` gives each the parts that it names.
"""
