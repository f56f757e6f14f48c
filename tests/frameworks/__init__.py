"""Training through other people's frameworks, on two CPU ranks, against the unsharded run.

They need the environment that `make test-integrations` builds, so `make test` leaves them out.
"""
