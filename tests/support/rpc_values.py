"""Values that RPC must carry unchanged."""

TABLE = [
    ({}, ("cpu", "cpu"), ("cpu", "cpu"), "cpu", "cpu"),
    ({"cpu": "cpu"}, ("cpu", "cpu"), ("cpu", "cpu"), "cpu", "cpu"),
    ({"cpu": 0}, ("cpu", "cpu"), (0, 0), 0, "cpu"),
    ({"cpu": 1}, ("cpu", "cpu"), (1, 1), 1, "cpu"),
    ({0: "cpu"}, (0, 0), ("cpu", "cpu"), "cpu", 0),
    ({1: "cpu"}, (1, 1), ("cpu", "cpu"), "cpu", 1),
    ({"cpu": "meta"}, ("cpu", "cpu"), ("meta", "meta"), "meta", "meta"),
    ({0: 1, 1: 0}, (0, 1), (1, 0), 1, 0),
    ({0: 0}, (0, "cpu"), (0, "cpu"), 0, 0),
]
