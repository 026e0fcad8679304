"""Plugins that mirror and grow the disks of running VMs."""
