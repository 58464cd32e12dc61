"""Devices and hosts: the mesh, random keys, batches, memory, and how a job fails."""
