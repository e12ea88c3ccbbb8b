"""AdaPruneFL ("Data-free adaptive structured pruning for federated learning").

Each slow client gets a sub-model that it can train and return by a common deadline.
"""
