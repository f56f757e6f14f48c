"""How a worker joins a group in `init_rpc`.

`membership.py` has the protocol, which all groups share. `fixed_group.py` and `dynamic_group.py`
say only how a worker learns of those before it, and when a newcomer is let in.
`checks.py` says which workers fit together.
"""
