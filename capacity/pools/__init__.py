"""What this process knows of the pools: its cache of them, the polling that feeds it, and what they hold."""
