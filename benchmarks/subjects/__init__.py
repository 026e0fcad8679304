"""What is measured. Each subject runs in a process of its own, and a peer's in the peer's environment."""
