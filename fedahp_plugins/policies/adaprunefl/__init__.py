"""AdaPruneFL ("Data-free adaptive structured pruning for federated learning"), and local steps.

Each slow client gets a sub-model and a share of its steps with which it meets a common deadline.
"""
