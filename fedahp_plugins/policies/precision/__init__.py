"""How coarse the codec may be. Jobs differ a hundredfold in that, so it is measured.

Training answers coding error by undoing it. The server knows the error that it publishes, and so
sees in each update how much work went into repairs. It keeps that work within a budget.
"""
